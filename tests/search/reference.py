"""A slow search of one game, with a node an object, as the papers give it."""

import math

import numpy as np


class Node:
    def __init__(self, game, states, evaluator):
        view = game.view(states)
        self.states, self.player, self.legal = states, view.player[0], view.legal[0].nonzero()[0].tolist()
        self.children, self.rewards, self.returns = {}, {}, {move: [] for move in self.legal}
        self.value = 0.0
        if self.legal:
            logits, value = evaluator(view.observation)
            weights = {move: math.exp(logits[0, move]) for move in self.legal}
            self.prior = {move: weight / sum(weights.values()) for move, weight in weights.items()}
            self.value = float(value[0])

    def n(self, move):
        return len(self.returns[move])

    def q(self, move):
        return sum(self.returns[move]) / self.n(move)


class Reference:
    def __init__(self, game, evaluator, discount):
        self.game, self.evaluator, self.discount = game, evaluator, discount

    def visit(self, node, move):
        if move in node.children:
            child = node.children[move]
            value = self.visit(child, self.choose(child)) if child.legal else 0.0
        else:
            states, rewards = self.game.step(node.states, np.array([move]))
            child = node.children[move] = Node(self.game, states, self.evaluator)
            node.rewards[move], value = rewards[0], child.value
        node.returns[move].append(
            node.rewards[move] + self.discount * (value if child.player == node.player else -value)
        )
        return node.returns[move][-1]


class PUCTReference(Reference):
    def run(self, states, simulations, rule, noise):
        self.c, root = rule.c, Node(self.game, states, self.evaluator)
        if noise is not None:
            total = sum(noise[move] for move in root.legal)
            root.prior = {
                move: (1 - rule.noise) * p + rule.noise * noise[move] / total
                for move, p in root.prior.items()
            }
        for _ in range(simulations):
            self.visit(root, self.choose(root))
        action = max(root.children, key=lambda move: (root.n(move), root.q(move), -move))
        return root, action, {move: root.n(move) / simulations for move in root.legal}

    def choose(self, node):
        seen = [value for returns in node.returns.values() for value in returns]

        def score(move):
            q = node.q(move) if node.n(move) else np.mean([node.value, *seen])
            return q + self.c * node.prior[move] * math.sqrt(len(seen) or 1) / (1 + node.n(move))

        return max(node.legal, key=score)


class GumbelReference(Reference):
    def run(self, states, simulations, rule, noise):
        self.scale, root = rule.scale, Node(self.game, states, self.evaluator)
        liking = {move: math.log(p) + (0 if noise is None else noise[move]) for move, p in root.prior.items()}
        left = sorted(root.legal, key=liking.get, reverse=True)[: min(rule.considered, simulations)]
        rounds, budget = max(math.ceil(math.log2(len(left))), 1), simulations
        while True:
            each = max(simulations // (rounds * len(left)), 1) if len(left) > 2 else budget
            for move in (left * each)[:budget]:
                self.visit(root, move)
                budget -= 1
            left.sort(key=lambda move: liking[move] + self.sigma(root, root.q(move)), reverse=True)
            if not budget:
                return root, left[0], self.improved(root)
            left = left[: math.ceil(len(left) / 2)]

    def sigma(self, node, q):
        return (50 + max(map(node.n, node.legal))) * self.scale * q

    def improved(self, node):
        total, mixed = sum(map(node.n, node.legal)), node.value
        if total:
            mean = np.average(
                [node.q(move) for move in node.children], weights=[node.prior[move] for move in node.children]
            )
            mixed = (node.value + total * mean) / (1 + total)
        weights = {
            move: p * math.exp(self.sigma(node, node.q(move) if node.n(move) else mixed))
            for move, p in node.prior.items()
        }
        return {move: weight / sum(weights.values()) for move, weight in weights.items()}

    def choose(self, node):
        policy, total = self.improved(node), sum(map(node.n, node.legal))
        return max(node.legal, key=lambda move: policy[move] - node.n(move) / (1 + total))
