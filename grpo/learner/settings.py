"""The `train`, `train_model`, `optimizer` and `loss` sections."""

from dataclasses import dataclass
from typing import Any

from grpo.errors import UserError
from grpo.setting import setting

MICRO_BATCH_TOKENS = {"cpu": 640, "cuda": 8192}  # larger micro-batches are hardly faster
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}  # glibc maps every block over 32 MB anew, which is slow
# Attention keeps each sample's own copy of the keys and values that it reads, also those of a shared prefix. These
# count against the budget too, at this many to a token, since they are far smaller than a token's activations.
KEYS_PER_TOKEN = 8
_SWITCH: dict[str, bool | str] = {
    "auto": "auto",
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}


@dataclass
class TrainSettings:
    steps: int = setting(20, "Batches to train on; 0 only evaluates.", at_least=0, may_change=True)
    prompts_per_step: int = setting(8, "Prompts in a batch.", at_least=1)
    group_size: int = setting(8, "Samples per prompt.", at_least=2)
    passes_per_batch: int = setting(1, "How often each batch is trained on.", at_least=1)
    minibatches: int = setting(1, "Optimizer updates per pass, each on a share of the prompts.", at_least=1)
    checkpoint_every: int = setting(10, "Steps between checkpoints; 0: never by steps.", at_least=0, may_change=True)
    checkpoint_minutes: float = setting(
        15.0, "Minutes between checkpoints; 0: never by time.", at_least=0, may_change=True
    )
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints are kept.", at_least=1, may_change=True)
    keep_weights_every: int = setting(
        0, "Steps between loadable copies in weights/; 0: none.", at_least=0, may_change=True
    )
    keep_best: bool = setting(False, "Keep the weights of the best evaluation in best/.", may_change=True)
    merge_adapter: bool = setting(False, "Write loadable weights as a whole model, with LoRA merged.", may_change=True)
    prove_weights: bool = setting(
        True, "Load final/ with plain transformers or peft, and check that it is the trained policy.", may_change=True
    )


@dataclass
class TrainModelSettings:
    num_devices: int = setting(1, "Processes that the learner is sharded over.", at_least=1, may_change=True)
    torch_dtype: str = setting(
        "auto",
        "The learner's arithmetic; auto is bfloat16 on a GPU, else float32. Trained weights are always float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    gradient_checkpointing: Any = setting(
        "auto",
        "Recompute activations to save memory: true, false, or auto, which does so only if the GPU needs it.",
        may_change=True,
    )
    micro_batch_tokens: int | None = setting(
        None,
        "Tokens per forward pass; null is 640 on a CPU, and on a GPU as many as fit, up to 8192.",
        at_least=1,
        may_change=True,
    )
    share_prompts: bool = setting(True, "Compute a prompt once for its group, if the model allows.", may_change=True)

    def check(self) -> None:
        """Also leaves `gradient_checkpointing` as a bool or "auto", from any spelling that Hydra takes for a bool."""
        typed = str(self.gradient_checkpointing).lower()
        if typed not in _SWITCH:
            raise UserError(f"train_model.gradient_checkpointing={typed} must be true, false or auto.")
        self.gradient_checkpointing = _SWITCH[typed]


@dataclass
class OptimizerSettings:
    lr: float = setting(5e-4, "AdamW's peak learning rate.", at_least=0)
    beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", at_least=0, at_most=0.9999)
    beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", at_least=0, at_most=0.999999)
    eps: float = setting(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", at_least=0)
    clip_grad_norm: float = setting(1.0, "The largest gradient norm; 0: no clipping.", at_least=0)
    warmup_steps: int = setting(0, "Steps over which the rate rises linearly.", at_least=0)
    decay: str = setting("none", "How the rate falls after warm-up.", choices=("none", "linear", "cosine"))
    decay_steps: int | None = setting(None, "The step at which the decay reaches 0; null is train.steps.", at_least=1)


@dataclass
class LossSettings:
    _target_: str = setting("grpo.learner.loss.Loss", "The loss's class, called with this section.")
    name: str = setting("grpo", "The loss's name in records.")
    advantage_scale: str = setting(
        "group", "Divide advantages by the rewards' deviation in this.", choices=("group", "batch", "none")
    )
    ratio: str = setting("token", "One importance ratio for each of these.", choices=("token", "sequence"))
    clip_low: float | None = setting(0.2, "The ratio is clipped below 1 - this; null: not.", at_least=0, at_most=1)
    clip_high: float | None = setting(0.2, "The ratio is clipped above 1 + this; null: not.", at_least=0)
    clip_keeps_gradient: bool = setting(False, "Use the clipped ratio as a constant weight, as CISPO does.")
    normalize: str = setting(
        "sequence",
        "Average within each sequence first, over all tokens at once, or over samples x max_tokens.",
        choices=("sequence", "token", "constant"),
    )
    kl_to_ref_coeff: float = setting(0.0, "Weight of the KL to the reference policy.", at_least=0)
    kl_to_inference_coeff: float = setting(0.0, "Weight of the KL to the engine's policy.", at_least=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus.", at_least=0)
    mask_truncated: bool = setting(False, "Leave truncated samples out of the loss; they still count in the baseline.")
    overlong_share: float = setting(
        0.0, "DAPO's length penalty grows over this last share of max_tokens; 0: off.", at_least=0, at_most=1
    )
    overlong_penalty: float = setting(1.0, "The length penalty at max_tokens.", at_least=0)
    resample_rounds: int = setting(0, "How often a group with equal rewards is replaced by a new prompt's.", at_least=0)
    correction: str = setting(
        "auto",
        "Importance weights against the engine; auto is token if the engine is stale or less precise.",
        choices=("auto", "token", "sequence", "none"),
    )
    correction_cap: float = setting(2.0, "The largest importance weight.", at_least=1)
    correction_masks: bool = setting(False, "Give weight 0, instead of the cap, to what exceeds it.")
    options: dict[str, Any] = setting({}, "Free-form settings for a loss of your own.")
    reference: str = setting(
        "start",
        "The reference policy: the one that the run began with, or the base model without any adapter.",
        choices=("start", "base"),
    )
