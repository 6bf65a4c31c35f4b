"""Random JSON schemas whose texts are of bounded length, so that even a model that babbles completes them."""

import itertools
import random

NAMES = ["name", "age", "tags", "id", "città", "名前", "a b", 'say "hi"', "a/b", "$ref", "type", "maximum", "items"]
WORDS = ["red", "green", "", "naïve", "😀", "line\nbreak", "back\\slash", "\x01", 0, -7, 2.5, True, None, [1, "a"]]
PATTERNS = ["^[A-Z]{2}-[0-9]{3}$", r"^\d{1,4}$", "^(yes|no|maybe)$", r"^\w{1,6}@[a-z]{1,5}\.com$", "^[é中😀]{1,3}$"]
FORMATS = ["date", "ipv4", "uuid"]


class _Drawer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.definitions = {}
        self.numbers = itertools.count()

    def string(self):
        least = self.random.randint(0, 4)
        lengths = {"minLength": least, "maxLength": least + self.random.randint(0, 12)}
        options = [lengths, lengths, {"pattern": self.random.choice(PATTERNS)}, {"format": self.random.choice(FORMATS)}]
        return {"type": "string"} | self.random.choice(options)

    def integer(self):
        low = self.random.randint(-1000, 1000)
        high = low + self.random.choice([10, 100, 10**6])
        lower = self.random.choice(["minimum", "exclusiveMinimum"])
        upper = self.random.choice(["maximum", "exclusiveMaximum"])
        return {"type": "integer", lower: low, upper: high} | self.random.choice([{}, {}, {"multipleOf": 3}])

    def number(self):
        low = self.random.randint(-200, 200) / 4
        return {"type": "number", "minimum": low, "maximum": low + self.random.randint(1, 90), "multipleOf": 0.25}

    def listed(self):
        return self.random.choice([{"enum": self.random.sample(WORDS, 3)}, {"const": self.random.choice(WORDS)}])

    def simple(self):
        return {"type": self.random.choice(["boolean", "null", ["boolean", "null"]])}

    def object(self, depth):
        names = self.random.sample(NAMES, self.random.randint(1, 3))
        return {
            "type": "object",
            "properties": {name: self.any(depth) for name in names},
            "required": [name for name in names if self.random.random() < 0.75],
            "additionalProperties": False,
        }

    def array(self, depth):
        least = self.random.randint(0, 2)
        return {"type": "array", "items": self.any(depth), "minItems": least, "maxItems": least + 1}

    def tuple(self, depth):
        return {"type": "array", "prefixItems": [self.any(depth), self.any(depth)], "items": False, "minItems": 2}

    def union(self, depth):
        options = [
            {"anyOf": [self.any(depth), self.any(depth)]},
            {"oneOf": [self.string(), self.integer()]},
            {"allOf": [self.integer(), {"multipleOf": 2}]},
        ]
        return self.random.choice(options)

    def reference(self, depth):
        name = f"Part{next(self.numbers)}"
        self.definitions[name] = self.any(depth)
        return {"$ref": f"#/$defs/{name}"}

    def any(self, depth):
        if depth and self.random.random() < 0.5:
            return self.random.choice([self.object, self.array, self.tuple, self.union, self.reference])(depth - 1)
        return self.random.choice([self.string, self.string, self.integer, self.number, self.listed, self.simple])()


def random_schema(seed):
    drawer = _Drawer(seed)
    schema = drawer.object(2) if seed % 4 else drawer.any(3)
    return schema | {"$defs": drawer.definitions}
