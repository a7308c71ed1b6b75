"""Writes the rows of the other examples again: python examples/make_rows.py"""

import json
import random
from itertools import product
from pathlib import Path

CITIES, TEAMS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi"], ["sales", "legal", "design", "support", "audit"]
WANTS = {
    "COUNT(*)": ["How many people {}?", "Count the staff who {}."],
    "MAX(pay)": ["What is the highest pay of those who {}?", "What does the best paid earn among staff who {}?"],
    "MIN(pay)": ["What is the lowest pay of those who {}?", "What does the worst paid earn among staff who {}?"],
    "SUM(pay)": ["What is the total pay of those who {}?"],
    "MAX(age)": ["How old is the oldest of the staff who {}?"],
    "MIN(age)": ["How old is the youngest of the staff who {}?"],
}
PLACES = {f"city = '{city}'": [f"live in {city}", f"are based in {city}"] for city in CITIES}
JOBS = {f"team = '{team}'": [f"work in {team}", f"belong to the {team} team"] for team in TEAMS}
AGES = {f"age > {age}": [f"are older than {age}", f"are over {age}"] for age in (30, 35, 40, 45)}
AGES |= {f"age < {age}": [f"are younger than {age}", f"are under {age}"] for age in (35, 40, 45, 50)}
NAMES, THINGS = ["Ana", "Ben", "Chi", "Dev", "Eva", "Finn"], ["apples", "coins", "books", "shells", "pens", "eggs"]
STORIES = [
    ("{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", lambda a, b: a + b),
    ("{name} finds {a} {things} on Monday and {b} on Tuesday. How many is that in all?", lambda a, b: a + b),
    ("{name} has {a} {things} and gives away {b}. How many {things} are left?", lambda a, b: a - b),
    ("{name} had {a} {things} but lost {b} of them. How many does {name} still have?", lambda a, b: a - b),
    ("{name} has {a} boxes with {b} {things} in each. How many {things} is that?", lambda a, b: a * b),
]


def questions(rng):
    """No query occurs twice, so every held-out query is new."""
    filters = [[one] for group in (PLACES, JOBS, AGES) for one in group.items()]
    filters += [
        pair for groups in ((PLACES, JOBS), (PLACES, AGES), (JOBS, AGES)) for pair in product(*map(dict.items, groups))
    ]
    for (column, wordings), chosen in product(WANTS.items(), filters):
        question = rng.choice(wordings).format(" and ".join(rng.choice(words) for _, words in chosen))
        yield {
            "question": question,
            "sql": f"SELECT {column} FROM staff WHERE {' AND '.join(sql for sql, _ in chosen)}",
        }


def problems(rng):
    """No story occurs twice with the same numbers."""
    for (story, solve), a, b in product(STORIES, range(3, 21), range(2, 10)):
        if 0 < solve(a, b) <= 100:
            text = story.format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
            yield {"prompt": [{"role": "user", "content": text}], "answer": solve(a, b)}


if __name__ == "__main__":
    for name, rows in (("sql", questions), ("arithmetic", problems)):
        lines = [json.dumps(row) + "\n" for row in rows(random.Random(0))]
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(random.Random(0).sample(lines, 500)))
