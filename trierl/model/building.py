"""From a config to a policy."""

from trierl.chat.images import PROCESSOR_TEMPLATE, processor_template
from trierl.chat.tool_templates import preset_vocabulary, supply_tool_templates
from trierl.config import LoRAConfig, ModelConfig, SamplingConfig
from trierl.core import ranks
from trierl.core.errors import UserError
from trierl.core.run_folder import read_origin
from trierl.engine.cpu_linear import has_bf16, large_linears
from trierl.engine.layers import decoder_layers
from trierl.model import lora
from trierl.model.devices import choose_device, choose_precision
from trierl.model.loading import load_policy, load_skeleton
from trierl.model.policy import Policy
from trierl.model.sources import adapter_folder
from trierl.tasks.task import Task

# Of linear layers. SmolLM2-135M, with 106 million, is the smallest that bf16 was measured on.
CPU_BF16_WEIGHTS = 100_000_000


def is_sharded(config: ModelConfig) -> bool:
    return ranks.count() > 1 and config.fsdp


def precision_for(config: ModelConfig, source: str) -> str:
    """What --precision means for this model."""
    device = choose_device(config.device)
    if config.precision != "auto" or device.type != "cpu" or not has_bf16():
        return choose_precision(config.precision, device)
    if config.packing != "trie" or config.load_in_4bit:  # neither has the tuned path
        return "fp32"
    model = load_skeleton(source, config.model_name or read_origin(source).model_name)
    layers = (layer for block in decoder_layers(model) for layer in large_linears(block))
    return "bf16" if sum(x.weight.numel() for x in layers) >= CPU_BF16_WEIGHTS else "fp32"


def build_policy(
    config: ModelConfig,
    task: Task,
    source: str,
    *,
    stay_on_cpu: bool = False,
    frozen: bool = False,
    for_lora: bool = False,
) -> Policy:
    """`load_policy`, with the config's settings and the task's tokens and templates."""
    if config.load_in_4bit and is_sharded(config):
        raise UserError("--load_in_4bit does not work with --fsdp: drop one of them")
    own = config.part(LoRAConfig)
    shape = own.lora_rank, own.lora_alpha, own.lora_targets
    keep_adapter = (
        for_lora and own.continue_adapter and lora.has_shape(adapter_folder(source), *shape)
    )
    syntax = preset_vocabulary(task.toolbox.schemas) if task.tools else []
    policy = load_policy(
        source,
        model_name=config.model_name or read_origin(source).model_name,
        special_tokens=task.special_tokens,
        seed=config.seed,
        device=config.device,
        precision=precision_for(config, source),
        packing=config.packing,
        token_budget=config.token_budget,
        temperature=config.part(SamplingConfig).temperature,
        vocabulary=[*task.vocabulary, *syntax],
        stay_on_cpu=stay_on_cpu,
        cuda_graphs=config.cuda_graphs,
        kernels=config.kernels,
        frozen=frozen,
        load_in_4bit=config.load_in_4bit,
        keep_vision=config.keep_vision,
        keep_adapter=keep_adapter,
        max_image_tokens=config.max_image_tokens,
    )
    if template := task.chat_template_kwargs.get("chat_template"):
        policy.tokenizer.chat_template = template  # so that the saved model is served with it
        policy.processor_files.pop(PROCESSOR_TEMPLATE, None)  # which would outrank it
    if task.tools:
        if processor_template(policy.processor_files) == policy.tokenizer.chat_template:
            policy.processor_files.pop(PROCESSOR_TEMPLATE, None)  # so that it gets the tools too
        supply_tool_templates(policy.renderer, source)
    return policy


def add_adapter(config: LoRAConfig, policy: Policy, seed: int) -> None:
    """A model that was loaded with its adapter unmerged goes on with that one."""
    rank, alpha, targets = config.lora_rank, config.lora_alpha, config.lora_targets
    if lora.has_lora(policy.model):
        lora.check_same_shape(policy.model, rank, alpha, targets)
    else:
        # Runs from before --keep_vision let peft choose the layers, the vision tower's among them.
        targets = targets or ([] if config.part(ModelConfig).keep_vision else ["all-linear"])
        lora.add_lora(policy.model, rank, alpha or 2 * rank, targets, seed)
