"""The units that are known to be units.

The list is short on purpose. A library of all units also reads the variables `ab` and `t` as attobarns and tonnes.
"""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Unit:
    dimensions: frozenset[tuple[str, int]]  # such as length to the power 1 and time to the power -1
    size: Fraction  # in the base units of those dimensions


# For each dimension, the size and the names of its units. Words, of four letters or more, also stand for their plurals.
_TABLE = {
    "length": {
        "1e-10": "angstrom Å \\AA",
        "1e-9": "nm nanometer",
        "1e-6": "µm micrometer micron",
        "0.001": "mm millimeter 毫米",
        "0.01": "cm centimeter 厘米",
        "0.1": "dm decimeter 分米",
        "1": "m meter 米",
        "1000": "km kilometer 千米 公里",
        "0.0254": "in inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yds yard",
        "1609.344": "mi mile",
    },
    "mass": {
        "0.001": "mg milligram",
        "1": "g gram 克",
        "1000": "kg kgs kilogram kilo 千克 公斤",
        "1e6": "tonne 吨",
        "28.349523125": "oz ounce",
        "453.59237": "lb lbs pound",
    },
    "time": {
        "1e-9": "ns nanosecond",
        "1e-6": "µs microsecond",
        "0.001": "ms millisecond",
        "1": "s sec secs second 秒",
        "60": "min mins minute 分钟",
        "3600": "h hr hrs hour 小时",
        "86400": "day days 天",
        "604800": "week",
    },
    "calendar": {
        "1": "month",
        "12": "yr yrs year 年",
        "120": "decade",
        "1200": "century centuries",
        "12e6": "Myr",
        "12e9": "Gyr",
    },
    "volume": {"0.001": "ml mL cc milliliter 毫升", "1": "L l liter 升"},
    "US volume": {"1": "cup cups", "2": "pint", "4": "qt quart", "16": "gal gallon"},
    "dollar": {"0.01": "cent ¢", "1": "$ USD dollar"},
    "euro": {"1": "€ EUR euro"},
    "sterling": {"1": "£ GBP"},
    "yuan": {"1": "¥ yuan 元"},
    "rupee": {"1": "₹ rupee"},
    "percent": {"1": "% percent pct"},
    "degree": {"1": "° deg degree 度"},
    "radian": {"1": "rad radian"},
    "celsius": {"1": "°C celsius"},
    "fahrenheit": {"1": "°F fahrenheit"},
    "kelvin": {"1": "K kelvin"},
    "energy": {"1": "J joule", "1000": "kJ kilojoule", "1e6": "MJ", "3.6e6": "kWh", "1e-7": "erg ergs"},
    "calorie": {"1": "cal calorie", "1000": "kcal kilocalorie"},
    "electronvolt": {"1": "eV", "1e3": "keV", "1e6": "MeV", "1e9": "GeV"},
    "force": {"1": "N newton", "1000": "kN"},
    "power": {"0.001": "mW", "1": "W watt", "1000": "kW kilowatt", "1e6": "MW megawatt"},
    "pressure": {"1": "Pa pascal", "1000": "kPa", "1e6": "MPa", "1e9": "GPa", "1e5": "bar", "101325": "atm"},
    "frequency": {"1": "Hz hertz", "1e3": "kHz", "1e6": "MHz", "1e9": "GHz", "1/60": "rpm"},
    "voltage": {"0.001": "mV", "1": "V volt", "1000": "kV"},
    "current": {"0.001": "mA", "1": "A amp amps ampere"},
    "resistance": {"1": "Ω ohm ohms \\Omega", "1000": "kΩ"},
    "charge": {"1": "C coulomb"},
    "amount": {"0.001": "mmol", "1": "mol mole"},
    "bytes": {"1": "byte", "1e3": "kB KB kilobyte", "1e6": "MB megabyte", "1e9": "GB gigabyte", "1e12": "TB terabyte"},
    "parsec": {"1": "pc parsec", "1e3": "kpc", "1e6": "Mpc"},
    "astronomical unit": {"1": "AU au"},
    "light year": {"1": "ly"},
    "atomic mass": {"1": "amu Da dalton"},
    "psi": {"1": "psi"},
    "mercury": {"1": "mmHg torr"},
    "magnetic field": {"0.001": "mT", "1": "T tesla"},
    "capacitance": {"1e-12": "pF", "1e-9": "nF", "1e-6": "µF", "1": "F farad"},
    "decibel": {"1": "dB decibel"},
    "ppm": {"1": "ppm"},
    "ton": {"1": "ton tons"},
    "weber": {"1": "Wb weber"},
    "acre": {"1": "acre"},
    "hectare": {"1": "hectare"},
    "unit": {"1": "unit"},
}
_UNITS = {
    name: (dimension, Fraction(size))
    for dimension, sizes in _TABLE.items()
    for size, names in sizes.items()
    for name in names.split()
}
_SYNONYMS = [
    (re.compile(pattern, re.IGNORECASE), spelling)
    for pattern, spelling in [
        (r"\bmph\b", "mi/h"),
        (r"\bkm?ph\b", "km/h"),
        (r"\bper cent\b", "percent"),
        (r"(met|lit)re", r"\1er"),
        (r"\\mu ", "µ"),
        (r"\bk ?\\Omega", "kΩ"),
        (r"\b(?-i:Nm)\b", "N m"),
        (r"(?<=\w) an? (?=(?:second|minute|hour)\b)", " per "),
        (r"/ ?\( ?(\w+)(?: |\\cdot)+(\w+) ?\)", r"/\1/\2"),  # J/(kg K)
        (r"(?:°|degrees?) ?(?:C|celsius)\b", "°C"),
        (r"(?:°|degrees?) ?(?:F|fahrenheit)\b", "°F"),
    ]
]
_FACTOR = re.compile(
    r" ?(?:(?P<divided>/|per )|\\cdot|\*)? ?(?P<prefix>square |sq\.? |cubic |cu\.? |平方|立方)?"
    r"(?P<name>°[CF]|[%°$€£¥₹¢]|\\?[a-zA-ZµΩÅ]+|" + "|".join(name for name in _UNITS if name >= "\u4e00") + ")"
    r"(?: ?\^ ?(?:\{ ?(?P<braced>-?\d) ?\}|(?P<power>-?\d))| (?P<suffix>squared|cubed)\b)?"
)
_POWERS = {"sq": 2, "平方": 2, "cu": 3, "立方": 3}
_LIKE_VARIABLES = re.compile(
    r"(?:(?!m/s)[a-zA-Z](?:/[a-zA-Z])?|ml(?=\^)"
    r"|mg|ms|ns|nm|mi|in|pc|dm|m[ATVW]|k[NV]|[np]F|cc|au|ly|dB|Da|AU)(?: ?\^.*)?"
)


def read_unit(text: str) -> tuple[Unit | None, str]:
    """Return the unit that `text` begins with, such as `km per hour` or `m^2`, and the text after it."""
    for pattern, spelling in _SYNONYMS:
        text = pattern.sub(spelling, text)
    dimensions: Counter[str] = Counter()
    size = Fraction(1)
    end = 0
    while (factor := _FACTOR.match(text, end)) and (known := _look_up(factor["name"])):
        if factor["name"] == "in" and re.match(r" \w", text[factor.end() :]):  # `5 in total`
            break
        if len(factor["name"]) == 1 and re.match(r"-[a-z]{3}", text[factor.end() :]):  # `5 T-shirts`
            break
        if factor["divided"] and not dimensions:  # `5 per day` does not say what is counted
            break
        if dimensions[known[0]] and not factor["divided"]:  # `5%%` is not a unit squared
            break
        power = _power(factor)
        dimensions[known[0]] += power
        size *= known[1] ** power
        end = factor.end()
    if not dimensions:
        return None, text
    return Unit(frozenset(dimensions.items()), size), text[end:]


def could_be_variables(unit: str) -> bool:
    """Return whether a unit that touches its number, as in `3m` or `3mg`, may just as well be a product."""
    return bool(_LIKE_VARIABLES.fullmatch(unit))


def conversion(stated: Unit, right: Unit) -> Fraction | None:
    """Return what a value in the `stated` unit is multiplied by to be in the `right` one, or None if they conflict."""
    if stated.dimensions == right.dimensions:
        return stated.size / right.size
    names = {name for name, _ in stated.dimensions | right.dimensions}
    if names in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
        return Fraction(1)
    return None


def _look_up(name: str) -> tuple[str, Fraction] | None:
    if name in _UNITS or len(name) < 4:
        return _UNITS.get(name)
    word = name.lower()
    if len(word) > 4 and word not in _UNITS:
        word = word.removesuffix("s")
    return _UNITS.get(word)


def _power(factor: re.Match[str]) -> int:
    power = int(factor["braced"] or factor["power"] or 1)
    if word := factor["prefix"] or factor["suffix"]:
        power *= _POWERS[word[:2]]
    return -power if factor["divided"] else power
