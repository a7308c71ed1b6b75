"""Text-to-SQL over rows, with a SQLite tool.

drillyard train examples/sql.py:Sql --data examples/sql.jsonl
"""

import random
import re
import sqlite3
from typing import ClassVar

from drillyard import Action, Env, Step, Task, ToolCall

CITIES, TEAMS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi"], ["sales", "legal", "design", "support", "audit"]
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


def staff(rng: random.Random) -> sqlite3.Connection:
    """A new table for each task, so that no answer can be learned by heart. The model's queries can only read it."""
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE staff (city, team, age, pay)")
    rows = [(rng.choice(CITIES), rng.choice(TEAMS), rng.randint(18, 70), rng.randint(10, 999)) for _ in range(300)]
    db.executemany("INSERT INTO staff VALUES (?, ?, ?, ?)", rows)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
    db.set_progress_handler(lambda: True, 1_000_000)  # stops a query after so many instructions
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
    return db


class Sql(Env):
    system = "The table is staff(city, team, age, pay). Query it once, then answer with the number."
    max_turns = 2
    deterministic = True
    defaults: ClassVar = {
        "warm_start": 7,
        "warm_episodes": 12,
        "steps": 12,
        "tasks_per_step": 6,
        "group_size": 6,
        "max_new_tokens": 56,
        "learning_rate": 2e-4,
        "held_out": 0.2,
    }

    def reset(self, task: Task) -> str:
        self.db, self.gold, self.result = staff(task.rng), task.row["sql"], None
        self.tools = [self.query]
        return task.row["question"]

    def query(self, sql: str) -> str:
        """Run a SQLite query."""
        self.result = self.run(sql)
        return self.result

    def run(self, sql: str) -> str:
        try:
            return "\n".join(", ".join(map(str, row)) for row in self.db.execute(sql).fetchmany(3))[:100]
        except sqlite3.Error as error:
            return f"Error: {error}"

    def step(self, action: str) -> Step:
        """The answer. It counts only if the query found it, so that a guess solves nothing."""
        truth = self.run(self.gold)
        found = self.result == truth
        solved = found and re.findall(r"\d+|None", action) == [truth]
        return Step([], {"query": 0.5 * found, "answer": 0.5 * solved}, done=True, solved=solved)

    def expert(self) -> str:
        return Action(tool_calls=[ToolCall("query", {"sql": self.gold})]) if self.result is None else self.result
