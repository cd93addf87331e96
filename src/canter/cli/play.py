"""A person plays a board game against an agent, in the terminal."""

import numpy as np

from canter.core.errors import UsageError
from canter.runs.agents.game import GameAgent
from canter.runs.loading import load
from canter.search import SearchResult, replay

_HELP = "Type a move, or: hint, undo, quit."
_MOST_MOVES_SHOWN = 9


def play(run: str, simulations: int, second: bool, best: bool) -> None:
    if simulations < 1:
        raise UsageError(f"--simulations must be at least 1: got {simulations}.")
    agent = load(run, best=best)
    if not isinstance(agent, GameAgent):
        raise UsageError(
            f"{run} was trained by {agent.config.algorithm}, and `canter play` is for board games. "
            "Start with: canter train alphazero connect_four"
        )
    _Session(agent, simulations, second).run()


class _Session:
    def __init__(self, agent: GameAgent, simulations: int, second: bool) -> None:
        self._agent, self._game, self._simulations = agent, agent.game, simulations
        opener = int(self._game.view(self._game.initial(1)).player[0])
        self._side = 1 - opener if second else opener
        self._moves: list[int] = []
        self._own_turns: list[int] = []  # Where the person's moves stand among all.

    def run(self) -> None:
        print(_HELP, "A value runs from -1 for a loss to +1 for a win, for the side that moves.")
        while True:
            states = replay(self._game, self._moves)
            view = self._game.view(states)
            names = {
                move: self._game.move_name(states[0], move) for move in view.legal[0].nonzero()[0].tolist()
            }
            print(f"\n{self._game.draw(states[0]).rstrip()}\n")
            if names and view.player[0] != self._side:
                found = self._show_search(names)
                self._moves.append(int(found.action[0]))
                print(f"The agent plays {names[self._moves[-1]]}.")
                continue
            if not names:
                print(self._outcome())
            if not self._ask(names):
                return

    def _ask(self, names: dict[int, str]) -> bool:
        """Read until the position changes. False when the person leaves."""
        while True:
            try:
                answer = input("Your move: " if names else "undo, or quit: ").strip()
            except EOFError:
                print()
                return False
            move, word = _read_move(answer, names), answer.lower()
            if move is not None:
                print(_verdict(self._analyze(), move, names))
                self._own_turns.append(len(self._moves))
                self._moves.append(move)
                return True
            if word in ("q", "quit", "exit") or not (word or names):
                return False
            if word in ("u", "undo") and self._own_turns:
                del self._moves[self._own_turns.pop() :]
                return True
            if word in ("u", "undo"):
                print("You have made no move to undo.")
            elif not names:
                print("The game is over.")
            elif word in ("h", "hint"):
                self._show_search(names)
            else:
                listed = ", ".join(_label(move, name) for move, name in names.items())
                print(f"{answer!r} is no legal move. These are: {listed}. {_HELP}")

    def _analyze(self) -> SearchResult:
        return self._agent.analyze(self._moves, simulations=self._simulations)

    def _show_search(self, names: dict[int, str]) -> SearchResult:
        found = self._analyze()
        shown = sorted(
            sorted(names, key=lambda move: (-found.visits[0, move], -found.prior[0, move]))[
                :_MOST_MOVES_SHOWN
            ]
        )
        labels = [_label(move, names[move]) for move in shown]
        width = max(len("move"), *map(len, labels))
        print(f"  {'move':>{width}}  prior  visits  value")
        for move, label in zip(shown, labels, strict=True):
            value = f"{found.q[0, move]:+.2f}" if found.visits[0, move] else "-"
            chosen = "  <" * int(move == found.action[0])
            print(
                f"  {label:>{width}}  {found.prior[0, move]:5.0%}  {found.visits[0, move]:6}  {value:>5}{chosen}"
            )
        return found

    def _outcome(self) -> str:
        game, states, total = self._game, self._game.initial(1), 0.0
        for move in self._moves:
            sign = 1 if game.view(states).player[0] == self._side else -1
            states, rewards = game.step(states, np.array([move]))
            total += sign * rewards[0]
        if game.num_players == 1:
            return f"The game is over, with a return of {(-total if self._side else total) + 0:.3g}."
        return "You win." if total > 0 else "The agent wins." if total < 0 else "It is a draw."


def _read_move(answer: str, names: dict[int, str]) -> int | None:
    """By its name, or else by its number. Names may differ in case alone, as in chess."""
    for spellings in (
        {name: move for move, name in names.items()},
        {name.lower(): move for move, name in names.items()},
        {str(move): move for move in names},
    ):
        for typed in (answer, answer.lower()):
            if typed in spellings:
                return spellings[typed]
    return None


def _label(move: int, name: str) -> str:
    return name if name == str(move) or name.isdigit() else f"{name} ({move})"


def _verdict(found: SearchResult, move: int, names: dict[int, str]) -> str:
    best, q = int(found.action[0]), found.q[0]
    if move == best:
        return f"The search agrees, and values it at {q[move]:+.2f}."
    opinion = f"values it at {q[move]:+.2f}" if found.visits[0, move] else "did not try it"
    return f"The search {opinion}, and would play {names[best]} for {q[best]:+.2f}."
