"""The column `chat_template_kwargs`, in which a row has its own variables for the chat template."""

from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.columns import is_blank, parse_cell, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.tally import Remark
from nemo_rl.errors import UserError

TEMPLATE_VARIABLES = "chat_template_kwargs"


def read_template_variables(row: RawRow) -> Variables | None:
    """Return the row's variables, or None if it sets none."""
    given = row.values.get(TEMPLATE_VARIABLES)
    if is_blank(given):
        return None
    variables = parse_cell(given)
    if not isinstance(variables, dict):
        raise UserError(f"{where(row, TEMPLATE_VARIABLES)}: this must be an object of variables, not {given!r:.60}")
    return {name: value for name, value in variables.items() if value is not None} or None  # Arrow gives a row all keys


def remarks_on_unread(given: Variables | None, read: Variables) -> list[Remark]:
    """Return a remark on each of a row's variables that holds something and that the template does not read."""
    unread = [name for name, value in (given or {}).items() if name not in read and value not in ("", [], {})]
    finding = f"The chat template has no use for {TEMPLATE_VARIABLES}"
    return [Remark(f"{finding}.{name} in {{rows}}", drops=False) for name in unread]
