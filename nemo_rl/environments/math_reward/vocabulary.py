"""The words that change what a number beside them means, as regular expressions.

Nouns are too many to list, but these are few. So a word beside a number is harmless only if it is not here.
"""

import re

# Anywhere in the sentence that gives an answer, these withdraw it.
DOUBT = re.compile(
    r"\b(?:maybe|perhaps|probably|possibly|(?:I|I'd|I would|my|my best|just a) guess|I doubt|unsure|unlikely that"
    r"|not (?:sure|certain)|I (?:do not|don't) (?:know|think|believe)|(?:wrong|incorrect|false|not true) (?:that|to)"
    r"|quizás?|tal vez|peut-être|vielleicht|возможно)\b|也许|或许|可能是",
    re.IGNORECASE,
)

_NEGATIONS = r"not|never|no|nor|neither|cannot|except|unless|without|nicht|pas|não|non|не"
_BOUNDS = r"than|(?<=at )(?:least|most)|over|under|above|below|beyond|exceeds?|between|up to|almost|nearly"
_RELATIONS = r"multiples? of|divisible by|divides|times|(?:different|far) from|menos|moins|минус"
_ALTERNATIVES = r"or|either|ou|oder|или"
_OPERATIONS = (
    r"twice|thrice|double|triple|half|halves|(?:third|quarter|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?"
    r"|roots?|sqrt|log|logarithm|ln|sine?|cos|cosine|tan|tangent|factorial|reciprocal|inverse|opposite|negative"
    r"|minus|plus|power|squared?|cubed?|mod|modulo"
)
_FILLERS = r"be|es|equals?|to|the|a|an|exactly|about|just|quite|really|have|has|get|option"
_SUBJECTS = r"the|it|it's|that|final|answer|is|were"

# Directly before an answer of any kind: `not equal to`, `could be`, `or the answer is`.
DENIES_WHAT_FOLLOWS = re.compile(
    rf"(?:\b(?:{_NEGATIONS}|either|anything but|instead of|unlikely|wrong|incorrect|might|could|may)|n't)"
    rf"(?: (?:{_FILLERS}|also))* ?$"
    rf"|\b(?:if|whether|suppose|assume)(?: (?:{_SUBJECTS}))* ?$|\bor(?: (?:{_SUBJECTS}))+ ?$"
    r"|(?<=[^,] )(?:or|ou|oder|или) ?$"  # after a comma it restates: `2^4, or 16`
    r"|(?:不是|不为|不等于|或者?) ?$",
    re.IGNORECASE,
)

# Directly before a value: `at least 5`, `half of 5`.
CHANGES_WHAT_FOLLOWS = re.compile(
    rf"\b(?:{_BOUNDS})(?: or equal to| about)? ?$|\b(?:{_OPERATIONS})(?: of)? ?$|\b(?:{_RELATIONS}) ?$"
    r"|\b(?:más|menos|plus|moins) (?:de|que) ?$|\b(?:mehr|weniger) als ?$"
    r"|(?:大于|小于|至少|至多|超过|负|根号|分之|[十百千万亿]|hundred|thousand) ?$",
    re.IGNORECASE,
)

MAGNITUDE_WORDS = (
    r"(?:hundred|thousand|[a-z]+illion|dozen|lakh|crore|\w+teen|twentie)(?:th)?s?|tens|grand|gross|score|bn|mn|mln"
    r"|mio|mrd"
    r"|mil|mille|mila|mil+i?[oó]n\w*|milh\w+|mil+iard\w*|bil+[oó]n\w*|tausend|hundert|cientos?|docenas?"
    r"|тыс\w*|млн|млрд|миллион\w*|миллиард\w*"
)
_SYMBOLS = r"pi|tau|alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi|rho|sin|cos|tan|log|exp"
_FRACTIONS = r"third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|eleventh|twelfth"
_NUMERALS = r"(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif)ty)"

# Directly after a value: `5 squared`, `5 thirds`, `5 billionths`.
CHANGES_WHAT_PRECEDES = re.compile(
    rf"(?:{MAGNITUDE_WORDS}|{_SYMBOLS}|{_NUMERALS}|squared|cubed|factorial|sqrt|root|halves|half|point|repeating|recurring"
    rf"|(?:{_FRACTIONS})(?:s|(?! grade))|quarters? of|quarter$|negative|doubled|tripled|halved"
    r"|to the|raised|over|out of|times (?:the\b|[b-z\d]\b)|per mille|base|bce?|max|min|tops)\b"
    r"|[十百千万萬亿億兆半倍成折]|分之|的|多|又|[만억천]",
    re.IGNORECASE,
)

# Anywhere in the words after a value: `5 apples or more`, `5 hours and a half`, `5 percent of x`.
QUALIFIES = re.compile(
    rf"\b(?:{_ALTERNATIVES}|o más|at (?:least|most)|plus|minus|twice|divided|multiplied|modulo|mod|remainder"
    r"|wrong|incorrect|below zero|(?:is|was)(?: not|n't)"
    rf"|and (?:an? |some )?(?:{_NUMERALS}|half|third|quarter|bit|more|up|above|below|over|under)"
    r"|(?:in|of) (?:hundred|thousand|[a-z]+illion)s|y medi[oa])\b|(?-i: [b-z](?![\w.-]))"
    r"|以上|以下|或|不|半|ではあり|ではな",
    re.IGNORECASE,
)

# A word after a number is the thing counted unless it is one of these.
NOT_A_NOUN = re.compile(
    r"a|an|the|and|in|on|at|of|to|for|from|by|with|per|each|every|is|are|was|were|will|more|less|fewer|left|total"
    r"|altogether|overall|remain\w*|now|then|too|only|exactly|here|today|after|before|she|he|they|it|that|st|nd|rd|th"
    r"|if|as|so|we|up|when|while|between|into|out|away|back|again|long|tall|high|wide|old",
    re.IGNORECASE,
)


def is_word(letters: str) -> bool:
    """Tell a word from a product of variables, such as `xy` or `abc`."""
    if len(letters) <= 2:
        return bool(NOT_A_NOUN.fullmatch(letters))
    if letters.lower() in "abcdefghijklmnopqrstuvwxyz":
        return False
    return bool(re.search(r"[aeiou]|[a-w]y[a-w]|[A-Z]{2}s|^pcs$", letters)) and not re.search(r"x[yz]$", letters)
