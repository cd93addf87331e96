"""What each idea in stride is worth: `python -m benchmarks.learning.ablation`. A finished run is only read."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import canter
from benchmarks.markdown import fill, table
from canter.algorithms import Stride
from canter.modules import ValueBins

FOLDER = Path("runs/learning/ablation")
PAGE = Path(__file__).parents[2] / "docs" / "algorithms" / "stride.md"
FRAMES = {"HalfCheetah-v5": 18_000, "MountainCarContinuous-v0": 5000, "LunarLander-v3": 40_000}
FRAMES["MountainCar-v0"] = 40_000
WARMUP = dict.fromkeys(FRAMES, 1000) | {"MountainCarContinuous-v0": 3000}
SEEDS = 0, 1


class FreeWeights(Stride):
    def make_constraint(self):
        return None


class PlainFeatures(Stride):
    """The weights are still held to length 1."""

    def make_loss(self):
        for network in filter(None, (self.actor, self.critics)):
            for layer in network.modules():
                if isinstance(layer, torch.nn.RMSNorm):
                    layer.__class__ = torch.nn.Identity
        return super().make_loss()


class SquaredError(Stride):
    """The same network, but only the mean of its bins is learned."""

    class Bins(ValueBins):
        def cross_entropy(self, logits, values):
            return (self(logits) - values).square()

    def make_loss(self):
        loss = super().make_loss()
        loss.bins.__class__ = self.Bins
        return loss


VARIANTS = {
    "all of stride": (Stride, {}),
    "weights of any length": (FreeWeights, {}),
    "no norm on the features": (PlainFeatures, {}),
    "squared error, not classification": (SquaredError, {}),
    "1-step returns": (Stride, {"n_step": 1}),
    "new noise on every step": (Stride, {"noise_hold": 1}),
}


def final_return(variant: str, env: str, seed: int) -> float:
    file = FOLDER / f"{variant} {env} {seed}.json".replace(" ", "-")
    if not file.exists():
        kind, settings = VARIANTS[variant]
        settings = settings | {"frames": FRAMES[env], "seed": seed, "threads": 1, "eval_episodes": 10}
        settings["warmup_frames"] = WARMUP[env]
        with tempfile.TemporaryDirectory() as out:
            score = canter.train(kind, env, out=out, progress=False, **settings).summary["return"]
        FOLDER.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(score))
        print(f"{variant}, {env}, seed {seed}: {score:,.0f}", file=sys.stderr)
    return json.loads(file.read_text())


def cell(variant: str, env: str) -> str:
    scores = [final_return(variant, env, seed) for seed in SEEDS]
    each = "; ".join(f"{score:,.0f}" for score in scores)
    return f"**{statistics.fmean(scores):,.0f}** ({each})".replace("-", "−")


if __name__ == "__main__":
    rows = [[variant, *(cell(variant, env) for env in FRAMES)] for variant in VARIANTS]
    fill(
        PAGE, "ablation", table(["", *(f"{env}, {frames:,} frames" for env, frames in FRAMES.items())], rows)
    )
