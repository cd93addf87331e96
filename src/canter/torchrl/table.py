"""TorchRL's module paths, and where their names come from."""

_PARTS = "canter.torchrl.parts."

# For each of TorchRL's packages, the modules whose `__all__` make it up. The first that has a name gives it.
# Every path below a package offers all of that package's names.
HOMES: dict[str, tuple[str, ...]] = {
    "": (_PARTS + "helpers",),
    "_utils": (_PARTS + "helpers",),
    "checkpoint": (_PARTS + "absent",),
    "collectors": (_PARTS + "collectors", _PARTS + "episodes", "canter.collectors"),
    "data": (_PARTS + "buffers", _PARTS + "specs", "canter.data", _PARTS + "absent"),
    "envs": (_PARTS + "envs", _PARTS + "batches", _PARTS + "transforms", "canter.envs"),
    "modules": (_PARTS + "modules", _PARTS + "networks", "canter.modules"),
    "objectives": (
        _PARTS + "losses",
        _PARTS + "estimators",
        "canter.objectives",
        "canter.objectives.value.functional",
    ),
    "record": (_PARTS + "loggers", _PARTS + "recorder"),
    "render": (_PARTS + "absent",),
    "trainers": (_PARTS + "trainers",),
}

# Each module of TorchRL that has submodules, and those.
SUBMODULES: dict[str, str] = {
    "": " ".join(HOMES),
    "collectors": "collectors utils",
    "data": "datasets postprocs replay_buffers tensor_specs utils",
    "data.datasets": "d4rl minari_data",
    "data.postprocs": "postprocs",
    "data.replay_buffers": "replay_buffers samplers storages writers",
    "envs": "batched_envs common env_creator libs transforms utils",
    "envs.libs": "dm_control gym pettingzoo",
    "envs.transforms": "_base gym_transforms transforms vecnorm",
    "modules": "distributions models tensordict_module utils",
    "modules.distributions": "continuous discrete",
    "modules.models": "batchrenorm models multiagent utils",
    "modules.tensordict_module": "actors common exploration probabilistic rnn sequence",
    "modules.utils": "utils",
    "objectives": "a2c common cql crossq ddpg dqn iql ppo redq reinforce sac td3 tqc utils value",
    "objectives.value": "advantages functional",
    "record": "loggers recorder",
    "record.loggers": "common csv tensorboard utils wandb",
    "trainers": "helpers trainers",
    "trainers.helpers": "models",
}

# What to use for a name that we lack, where likeness of spelling would not find it.
INSTEAD: dict[str, str] = {
    "SyncDataCollector": "Collector",
    "MultiSyncDataCollector": "MultiSyncCollector",
    "MultiaSyncDataCollector": "MultiAsyncCollector",
    "aSyncDataCollector": "AsyncCollector",
    "DiscreteTensorSpec": "Categorical",
    "OneHotDiscreteTensorSpec": "OneHot",
    "BoundedTensorSpec": "Bounded",
    "UnboundedContinuousTensorSpec": "Unbounded",
    "LazyStackStorage": "ListStorage",
    "SelectTransform": "ExcludeTransform",
    "ObservationTransform": "Transform",
    "exploration": "EGreedyModule",
    "PettingZooEnv": "PettingZooWrapper",
    "VmasEnv": "PettingZooWrapper",
    "vmas": "PettingZooWrapper",
    "distributed": "RayCollector",
    "IPPOLoss": "ClipPPOLoss",
    "MAPPOLoss": "ClipPPOLoss",
    "Trainer": "canter.train",
    "Evaluator": "env.rollout",
    "MLFlowLogger": "canter train --track mlflow",
    "PixelRenderTransform": "GymEnv(from_pixels=True)",
    "llm": "canter train grpo",
}
