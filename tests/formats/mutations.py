"""Seeded damage to files: to their bytes, and to the messages or the JSON that they hold."""

import copy
import json

NUMBERS = (0, 1, -1, 2, 3, -2, 7, 64, 1000, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e9, 1e30, float("inf"), float("nan"))


def damage_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 5))):
        at, length = random.randrange(len(data) + 1), random.choice((1, 1, 2, 8))
        match random.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = random.randbytes(length)
            case 3:
                data[at : at + length] = b"\xff" * length
            case _:
                data[at : at + 1] = [random.choice((random.randrange(8), random.randrange(256)))]
    return bytes(data)


def damage_message(message, random):
    """A copy with some fields dropped, doubled, set to extremes or to what others hold."""
    message = copy.deepcopy(message)
    for _ in range(random.choice((1, 1, 2, 3))):
        if not (fields := list(_fields(message))):
            break
        owner, field = random.choice(fields)
        value = getattr(owner, field.name)
        alike = [item for pair in fields for item in _items(*pair) if pair[1].type == field.type]
        repeated, action = hasattr(value, "append"), random.randrange(6)
        if action == 0 and repeated:
            del value[random.randrange(len(value))]
        elif action == 1 and repeated:
            value.append(random.choice(value))
        elif field.message_type:
            if action == 2:
                owner.ClearField(field.name)
        else:
            try:
                if repeated:
                    value[random.randrange(len(value))] = _another(value[0], alike, random)
                else:
                    setattr(owner, field.name, _another(value, alike, random))
            except ValueError:  # The field cannot hold that number.
                owner.ClearField(field.name)
    return message


def _items(owner, field):
    value = getattr(owner, field.name)
    return list(value) if hasattr(value, "append") else [value]


def _fields(message):
    for field, _ in message.ListFields():
        yield message, field
        for item in _items(message, field) if field.message_type else ():
            yield from _fields(item)


def _another(old, alike, random):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return random.choice((random.choice(NUMBERS), old + random.choice((-1, 1))))
    if isinstance(old, float):
        return random.choice(FLOATS)
    if isinstance(old, bytes) and random.random() < 0.3:
        return damage_bytes(old, random)
    return random.choice(alike)


def damage_json(data, random):
    root = [json.loads(data)]
    for _ in range(random.choice((1, 1, 2))):
        places = list(_places(root))
        owner, key = random.choice(places)
        old, action = owner[key], random.randrange(8)
        if action == 0 and owner is not root:
            del owner[key]
        elif action == 1:
            owner[key] = random.choice((None, [], {}, "", [old], 1.5, True, 10**30))
        else:
            alike = [o[k] for o, k in places if type(o[k]) is type(old)]
            owner[key] = copy.deepcopy(_another(old, alike, random))
    return json.dumps(root[0]).encode()


def _places(owner):
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from _places(owner[key])
