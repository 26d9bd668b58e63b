"""The unit that is written with a value, so that 5 cm is not taken for 5 km."""

import re
from typing import NamedTuple

from trierl.rewards.maths.notation import TEXT

# Each unit's spellings, by what it measures. A plural's s is optional.
_SPELLINGS = {
    "length": [
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre kph",
        "inch inches",
        "ft foot feet",
        "yd yard",
        "mi mile mph",
    ],
    "mass": [
        "mg milligram",
        "g gram",
        "kg kilo kilogram",
        "oz ounce",
        "lb pound \u00a3",  # one word names the weight and the money
        "ton tonne",
    ],
    "volume": ["ml milliliter millilitre", "l liter litre", "gal gallon", "quart", "pint"],
    "time": [
        "millisecond",
        "sec second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "month",
        "yr year",
    ],
    "money": ["$ dollar usd", "\u00a2 cent", "\u20ac euro eur", "pence"],
    "share": ["% percent"],
    "angle": ["\u00b0 degree", "rad radian"],
}
_POWERS = {"square": 2, "sq": 2, "2": 2, "\u00b2": 2, "cubic": 3, "3": 3, "\u00b3": 3}
_AFTER_VALUE = re.compile(
    r"[ -]*(?:(?P<prefix>square|sq|cubic)\.? +)?(?P<name>[a-z]+|[%$\u00a2\u00a3\u20ac\u00b0])"
    r"(?: ?\^? ?(?P<power>[23\u00b2\u00b3])(?!\d))?(?P<word> squared| cubed)?"
)
_ASKED = re.compile(r"\b(?:how many(?: more| fewer| total)?|answer in|, in) ([a-z]+(?: [a-z]+)?)")


class Unit(NamedTuple):
    quantity: str  # what it measures
    name: str
    power: int = 1


_UNITS = {
    spelling: Unit(quantity, spellings.split()[0])
    for quantity, units in _SPELLINGS.items()
    for spellings in units
    for spelling in spellings.split()
}


def unit_of(value: str, after: str = "") -> Unit | None:
    """From a currency sign before the value, or the word after it. None if it has no known unit."""
    sign = re.match(r"-?\\?([$\u00a3\u20ac])", value)
    if sign:
        return _UNITS[sign[1]]
    text = re.sub(TEXT, r" \1", value + after[:40])
    text = re.sub(r"\^\{?\\circ\}?", "\u00b0", text)
    text = re.sub(r"\\[ ,;]|~", " ", text)
    text = re.sub(r"\\(?=%)|[{}]", "", text)
    number = re.match(r"(?:\\[a-z]+|[-+\d.,/( )])*[\d)]", text)
    return _leading_unit(text[number.end() :]) if number else None


def asked_unit(question: str) -> Unit | None:
    """The hours of "How many hours does it take?". None if it asks in no unit, or in several."""
    units = {_leading_unit(words) for words in _ASKED.findall(question.lower())}
    return units.pop() if len(units) == 1 else None


def _leading_unit(text: str) -> Unit | None:
    found = _AFTER_VALUE.match(text.lower())
    if not found:
        return None
    name = found["name"]
    unit = _UNITS.get(name) or (_UNITS.get(name.removesuffix("s")) if len(name) > 2 else None)
    if not unit or unit.quantity != "length":
        return unit
    word = {" squared": "2", " cubed": "3"}.get(found["word"])
    return unit._replace(power=_POWERS.get(found["prefix"] or found["power"] or word or "", 1))
