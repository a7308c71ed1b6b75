"""The names and values of a task, drawn from its seed. No two splits share any."""

import random
from collections.abc import Iterable, Sequence
from typing import get_args

from drillyard.records import Split

WORDS = {
    "train": """account admin agent alert archive asset audit backend backup badge batch billing blog broker budget
        bundle cache calendar campaign cart catalog channel chart chat client cluster comment contact coupon crawler
        cron customer daemon dashboard deploy device digest draft driver editor engine event export feed filter forum
        gallery gateway graph health history image import inbox index invoice job journal kernel label ledger login
        mailer market media member menu message metrics migrate mirror monitor news notify order outbox parser payment
        photo planner player portal preview printer profile proxy queue quota rating record relay render report review
        router runner sales scanner search sensor session shipping signup sitemap snapshot socket staging storage
        stream survey sync tenant ticket tracker upload vendor video wallet webhook widget worker""",
    "validation": """airline anchor beacon cargo census clinic compass courier docket estate fleet garden harbor hotel
        kiosk lobby lottery museum orchard parcel pilot radar recipe rental roster shuttle studio tariff tunnel
        zoning""",
    "test": """academy auction bakery ballot canteen cinema climate dispatch ferry forecast freight hangar insurer
        kitchen laundry library mortgage nursery payroll pension pharmacy quarry railway refund satellite stadium
        telemetry theatre vineyard warehouse""",
}
PACKAGES = {
    "train": """flask django requests numpy pandas redis celery boto3 jinja2 click pytest scipy pillow httpx fastapi
        uvicorn gunicorn sqlalchemy psycopg pymongo lxml arrow attrs rich tqdm pytz toml werkzeug markdown bcrypt
        paramiko tornado aiohttp seaborn sympy networkx tabulate watchdog loguru peewee""",
    "validation": "bottle falcon gevent kombu mako pendulum plotly scrapy twisted ujson",
    "test": "alembic bokeh cherrypy dask fabric marshmallow polars pyramid sanic starlette typer waitress",
}
KEYS = {
    "train": "port workers timeout retries threads limit interval size delay depth",
    "validation": "backlog shards priority",
    "test": "replicas capacity lifetime",
}


class Names:
    """Draws for one task. Nothing is drawn twice, so chained faults never meet."""

    def __init__(self, rng: random.Random, split: Split) -> None:
        self._rng, self._split = rng, split
        self._used: set[str] = set()

    def draw(self) -> dict[str, str]:
        """The fields that the templates of one fault can use."""
        old, version, newest = sorted(self._pick(f"{n // 10}.{n % 10}" for n in self._numbers(10, 100)) for _ in "123")
        keys = self._rng.sample(KEYS[self._split].split(), 2)
        return {
            **{field: self._name() for field in ("name", "other", "spare")},
            **{field: self._pick(map(str, self._numbers(100, 1000))) for field in ("value", "wrong", "extra")},
            "package": self._pick(PACKAGES[self._split].split()),
            "key": keys[0],
            "other_key": keys[1],
            "old_version": old,
            "version": version,
            "newest_version": newest,
            "pid": str(self._rng.choice(self._numbers(20, 100))),
        }

    def _name(self) -> str:
        words = WORDS[self._split].split()
        if self._rng.random() < 0.7:
            return self._pick(words)
        return self._pick(f"{self._rng.choice(words)}_{self._rng.choice(words)}" for _ in range(3))

    def _numbers(self, low: int, high: int) -> Sequence[int]:
        """Sevenths, so that no last digit belongs to one split."""
        remainders = [(0, 1, 2), (3, 4), (5, 6)][get_args(Split).index(self._split)]
        return [number for number in range(low, high) if number % 7 in remainders]

    def _pick(self, choices: Iterable[str]) -> str:
        choice = self._rng.choice([choice for choice in choices if choice not in self._used])
        self._used.add(choice)
        return choice
