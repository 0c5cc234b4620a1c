"""Short made-up facts to hide in a document, each with a question that only it answers."""

import random
from typing import NamedTuple

_MONTHS = "January February March April May June July August September October November December"
_NAMES = "Albatross Bramble Cobalt Driftwood Foxglove Granite Juniper Lantern Marigold Nutmeg Saffron Walnut"

# Each wording is a sentence, the topic that a reader would look for, and the question that it answers.
_WORDINGS = {
    "code": (
        ("The booking reference is {}.", "booking reference", "What is the booking reference?"),
        ("Quote voucher code {} to order.", "voucher code", "Which voucher code should be quoted?"),
        ("Parcel tracking ID: {}.", "tracking ID", "Find the tracking ID of the parcel."),
    ),
    "date": (
        ("The warranty ends on {}.", "warranty", "When does the warranty end?"),
        ("Next fire drill: {}.", "fire drill", "What is the date of the next fire drill?"),
        ("Rent is due by {}.", "rent", "By what date must the rent be paid?"),
    ),
    "price": (
        ("A printed copy costs ${}.", "printed copy", "How much does a printed copy cost?"),
        ("The delivery fee is ${}.", "delivery fee", "What is the delivery fee?"),
        ("Yearly membership: ${}.", "membership", "What is the price of a year's membership?"),
    ),
    "room": (
        ("The workshop meets in room {}.", "workshop", "In which room does the workshop meet?"),
        ("Lost property is in room {}.", "lost property", "What is the room number for lost property?"),
        ("Lunch is served in room {}.", "lunch", "Which room is lunch served in?"),
    ),
    "name": (
        ("The office cat is called {}.", "office cat", "What is the office cat called?"),
        ("Our ferry is named {}.", "ferry", "What is the name of the ferry?"),
        ("Guests stay at Hotel {}.", "hotel", "At which hotel do the guests stay?"),
    ),
}
FACT_KINDS = tuple(_WORDINGS)


class PlantedFact(NamedTuple):
    sentence: str
    topic: str
    question: str
    value: str
    wrong_values: tuple[str, ...]


def make_fact(kind: str, rng: random.Random) -> PlantedFact:
    sentence, topic, question = rng.choice(_WORDINGS[kind])
    values: dict[str, None] = {}
    while len(values) < 4:
        values[_generate_value(kind, rng)] = None
    value, *wrong = values
    return PlantedFact(sentence.format(value), topic, question, value, tuple(wrong))


def _generate_value(kind: str, rng: random.Random) -> str:
    if kind == "code":  # I and O are left out, since some typefaces draw them like digits.
        return f"{''.join(rng.choices('ABCDEFGHJKLMNPRSTUVWXYZ', k=2))}-{rng.randrange(1000, 10000)}"
    if kind == "date":
        return f"{rng.choice(_MONTHS.split())} {rng.randrange(1, 29)}, {rng.randrange(2028, 2040)}"
    if kind == "price":
        return f"{rng.randrange(11, 200)}.{rng.randrange(100):02}"
    if kind == "room":
        return str(rng.randrange(101, 1000))
    return rng.choice(_NAMES.split())
