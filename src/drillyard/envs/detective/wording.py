"""Places and sentences. Each split has its own, so that a verdict is about deduction and not about memory."""

from dataclasses import dataclass

from drillyard.records import Split

EMPTY, OCCUPIED = "empty", "occupied"
HOURS = [f"{hour}pm" for hour in range(3, 10)]


@dataclass(frozen=True)
class Wording:
    """Alternatives are parted by a bar, and places by a space."""

    rooms: str
    crimes: str
    alibi: str
    insistence: str
    admission: str
    entry: str
    alarm: str
    sighting: str
    denial: str
    shrug: str


WORDINGS: dict[Split, Wording] = {
    "train": Wording(
        rooms="library garden kitchen cellar attic garage office lobby gym chapel studio stable pantry lounge "
        "workshop bedroom hallway museum cafe barn tower clinic theater nursery basement porch shed sauna "
        "boathouse cloakroom conservatory dormitory scullery solarium stairwell storeroom vestibule infirmary",
        crimes="A painting was stolen|A safe was emptied|A necklace vanished|A letter was burned|A vase was smashed",
        alibi="I was in the {room}.|At the time I was in the {room}.|I spent that hour in the {room}."
        "|The {room}, that is where I was.|I never left the {room}.|You would have found me in the {room}.",
        insistence="I told you, the {room}.|It is true: I was in the {room}.|I stand by it. The {room}.",
        admission="All right, I was in the {room}, taking a nap.|Fine. I was hiding a gift in the {room}."
        "|I admit it, I was eating cake in the {room}.",
        entry="The {room} was {state} at {hour}.|At {hour} the {room} was {state}.|{hour}, {room}: {state}."
        "|The {room} shows as {state} for {hour}.|Checked at {hour}: {room} {state}."
        "|Sensors in the {room} read {state} at {hour}.|{room} ({hour}) - {state}"
        "|Around {hour}, a guard found the {room} to be {state}.|As of {hour}, the {room} is listed as {state}."
        "|The {room} door shows that at {hour} it was {state}.|Room: {room}. Time: {hour}. Result: {state}.",
        alarm="The alarm rang at {hour}.|It went off at {hour}.",
        sighting="I think I saw {suspect} in the {room}.|Someone like {suspect} was in the {room}, I believe.",
        denial="I owe nobody a penny.|My money is in good order.",
        shrug="I know nothing about that.|I cannot help you there.",
    ),
    "validation": Wording(
        rooms="balcony bakery dungeon gallery hangar orchard parlor vault canteen mill",
        crimes="A watch was taken|A will was forged",
        alibi="I was sitting in the {room}.|Back then I was inside the {room}.",
        insistence="As I said, the {room}.",
        admission="Very well, I was writing poems in the {room}.",
        entry="The {room} stood {state} at {hour}.|For {hour}, the {room} is marked {state}.",
        alarm="The bell sounded at {hour}.",
        sighting="It may have been {suspect} in the {room}.",
        denial="I have no debts.",
        shrug="That means nothing to me.",
    ),
    "test": Wording(
        rooms="archive ballroom courtyard greenhouse laundry observatory pavilion warehouse cabin foyer terrace lodge",
        crimes="A ring went missing|A statue was broken|A diary was copied",
        alibi="I stayed in the {room} throughout.|My evening was passed in the {room}."
        "|Just then I was busy in the {room}.",
        insistence="Believe me, it was the {room}.|Once more: the {room}.",
        admission="If you must know, I was playing cards in the {room}.|I confess I was dozing in the {room}.",
        entry="The {room} was recorded {state} at {hour}.|When {hour} came, the {room} remained {state}."
        "|Status of the {room}, {hour}: {state}.",
        alarm="A siren was triggered at {hour}.",
        sighting="Unless I am mistaken, {suspect} was in the {room}.",
        denial="Loans? I have never had one.",
        shrug="You are asking the wrong person.",
    ),
}
ROOMS = frozenset(room for wording in WORDINGS.values() for room in wording.rooms.split())
