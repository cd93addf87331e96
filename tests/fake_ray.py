"""A stand-in for `RayCluster` in this process, whose actors finish in a seeded order and die on demand."""

import dataclasses
import pickle
import random

import pytest

from canter.collectors.cluster import ActorLostError


@dataclasses.dataclass(eq=False)
class Actor:
    host: object
    queue: list = dataclasses.field(default_factory=list)
    is_dead: bool = False
    is_stuck: bool = False


@dataclasses.dataclass(eq=False)
class Ticket:
    actor: Actor
    arguments: tuple
    reply: bytes | None = None


class FakeCluster:
    is_connected = True

    def __init__(self):
        self.actors, self.stored, self.sent_weights, self.most_queued = [], [], 0, 0
        self.is_closed = self.actors_die = False
        self._random = random.Random(0)

    def spawn(self, kind, *arguments):
        self.actors.append(Actor(kind(*arguments), is_dead=self.actors_die))
        return self.actors[-1]

    def put(self, value):
        self.stored.append(pickle.loads(pickle.dumps(value)))
        return self.stored[-1]

    def call(self, actor, *arguments):
        actor.queue.append(ticket := Ticket(actor, pickle.loads(pickle.dumps(arguments))))
        self.sent_weights += arguments[0] is not None
        self.most_queued = max(self.most_queued, len(actor.queue))
        return ticket

    def first(self, tickets, timeout):
        """Each call may have ended by now, and at least one has."""
        running = [ticket for ticket in tickets if not ticket.actor.is_stuck]
        if not running:
            assert timeout is not None
            return None
        ended = [ticket for ticket in running if self._random.random() < 0.7] or running[-1:]
        for ticket in ended:
            while ticket.reply is None and not ticket.actor.is_dead:
                oldest = ticket.actor.queue.pop(0)
                oldest.reply = pickle.dumps(ticket.actor.host.serve(*oldest.arguments))
        return tickets.index(ended[0])

    def get(self, ticket):
        if ticket.actor.is_dead:  # Even a finished reply goes down with its machine.
            raise ActorLostError("It died.")
        return pickle.loads(ticket.reply)

    def kill(self, actor):
        actor.is_dead = True

    def close(self):
        self.is_closed = True


@pytest.fixture
def clusters(monkeypatch):
    """The fake clusters that have been made in place of real ones."""
    made = []

    def make(*_):
        made.append(FakeCluster())
        return made[-1]

    monkeypatch.setattr("canter.collectors.actors.RayCluster", make)
    return made
