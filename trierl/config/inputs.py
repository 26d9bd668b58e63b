"""Settings of the model, the data and the reward, which training and evaluation share."""

from dataclasses import dataclass

from trierl.config.fields import BaseConfig, at_least, flag, non_negative, number, positive, ranged

# fmt: off
_top_k = ranged(int, "0, or a whole number of at least 2 (one candidate gives no gradient)",
                lambda value: value == 0 or value >= 2)


@dataclass(frozen=True)
class ModelConfig(BaseConfig):
    """The model, and how it runs"""

    model_name: str | None = flag(
        None, "a hub id, a folder, or a preset (gpt-nano, gpt-micro, gpt-mini). For a raw .pt "
        "checkpoint, the model whose weights it holds")
    seed: int = flag(0, "random seed of the data order, sampling and new weights", at_least(0))
    device: str = flag("auto", "cuda, cuda:N, mps or cpu; auto takes the first that exists")
    precision: str = flag(
        "auto", "precision of compute (trained weights stay fp32); auto is bf16 on a CUDA GPU, "
        "fp16 with loss scaling on one without bf16 such as a T4, and on a CPU bf16 where that is "
        "faster",
        ["auto", "fp32", "bf16", "fp16"])
    packing: str = flag(
        "trie", "trie runs each shared prefix once; none runs plain padded batches",
        ["trie", "none"])
    token_budget: int | None = flag(
        None, "tokens per micro-batch; the KV cache then holds 16 times as many. It changes "
        "memory use, and not the gradient", at_least(1),
        unset="by free memory on CUDA, else 512 to 1024")
    kernels: str = flag(
        "auto", "fused uses Triton attention, and on CUDA compiled layers and CUDA graphs; auto "
        "is fused on CUDA. A CPU in bf16 compiles its training layers: under fused at once, and "
        "under auto after 50 updates", ["auto", "fused", "plain"])
    cuda_graphs: bool = flag(True, "with fused kernels, replay each decoding step as a CUDA graph")
    load_in_4bit: bool = flag(
        False, "store frozen weights in 4 bits; training then needs --lora_rank", fixed=True)
    keep_vision: bool = flag(
        True, "load a multimodal model whole, with its vision tower frozen, so that it is saved as "
        "it came; without this, it is loaded as AutoModelForCausalLM does", fixed=True)
    max_image_tokens: int | None = flag(
        None, "lower the resolution of images, so that each has at most this many tokens",
        at_least(1), unset="as the model's processor is set", fixed=True)
    fsdp: bool = flag(False, "under torchrun, shard the weights and optimizer state over the ranks")


@dataclass(frozen=True)
class SamplingConfig(BaseConfig):
    """Sampling"""

    sampler: str = flag("builtin", "what generates the samples", ["builtin", "vllm"])
    sampler_gpus: int = flag(
        1, "GPUs that --sampler splits the model across, from --rollout_device on", at_least(1))
    max_sampler_gap: float | None = flag(
        None, "stop when an external sampler's mean log-prob error is above this",
        positive, unset="0.2 in bf16 or fp16, and 0.01 in fp32")
    temperature: float = flag(1.0, "sampling temperature, which training uses too", positive)
    top_k: int = flag(
        0, "sample and score each token among the k likeliest; 0 uses all tokens", _top_k)
    top_p: float = flag(
        1.0, "sample each token among the likeliest that add up to this probability",
        ranged(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1))


@dataclass(frozen=True)
class ReflectionConfig(BaseConfig):
    """Reflection, in an environment"""

    reflect_model_path: str | None = flag(
        None, "a frozen model whose comment on each observation the policy reads; '' is none",
        unset="the one that the checkpoint was trained with")


@dataclass(frozen=True)
class DataConfig(BaseConfig):
    """The task and its data"""

    task: str | None = flag(None, "a bundled task's name, or FILE.py", unset="this script's own")
    data: str | None = flag(
        None, "a text, CSV, JSON, JSONL, xlsx or Parquet file of rows, a JSON file with train, dev "
        "and test, or hf:NAME for a `datasets` data set. Several are mixed, and scored apart",
        alias="data_split_path", options={"metavar": "DATA [DATA ...]"},
        unset="what the checkpoint was trained on, else the task's own")
    eval_data: str | None = flag(
        None, "a file or hf:NAME@SPLIT of dev rows, which are scored during training",
        unset="a tenth of --data")
    split_seed: int | None = flag(
        None, "random seed of the train, dev and test split", at_least(0),
        unset="the checkpoint's, else 0")
    max_new_tokens: int | None = flag(
        None, "most tokens in a completion, or in each turn", at_least(1),
        unset="the task's limit, else measured on the model's own answers; at least the longest "
        "solution")


@dataclass(frozen=True)
class MixtureConfig(BaseConfig):
    """Mixtures"""

    data_weights: list[float] | None = flag(
        None, "each source's share of the training rows: a number for each file of --data, or for "
        "each source of a mixture", non_negative, unset="the mixture's, else by number of rows")


@dataclass(frozen=True)
class CustomTaskConfig(BaseConfig):
    """Columns and rewards of the task `custom`. One that is not given is the checkpoint's"""

    prompt_column: str | None = flag(None, "column of the prompt", unset="recognised by name")
    answer_column: str | None = flag(
        None, "column of the answer; a.b is the field b in column a. For a list, a:any takes any "
        "one item as right, and a:all the whole list", unset="recognised by name")
    prompt_template: str | None = flag(
        None, "a prompt with columns in braces, as in 'Translate {text}'", unset="none")
    system_prompt: str | None = flag(
        None, "system message for every row", unset="the row's own, if any")
    chat_template: str | None = flag(
        None, "auto uses the model's chat template, if it has one; none uses plain text; or a "
        "Jinja file, which is then saved with the model", unset="auto")
    chat_template_kwargs: str | None = flag(
        None, """the template's variables, as in '{"enable_thinking": false}'""", unset="none")
    reward: list[str] | None = flag(
        None, "exact, number, math, choice, contains, format, json_schema, tests, regex, "
        "regex:PATTERN, FILE.py:FUNCTION or MODULE:FUNCTION. Several are "
        "summed, and the first decides what is correct", unset="the one that fits the answers",
        options={"action": "extend"})
    reward_weights: list[float] | None = flag(
        None, "a weight for each --reward", number, unset="all 1")
    reward_input: str | None = flag(
        None, "whether a TRL-style reward gets strings or chat messages; auto is messages when "
        "the data or --system_prompt has them", ["auto", "text", "chat"], unset="auto")
    correct_reward: float | None = flag(
        None, "what the first reward pays for a correct answer", number, unset="1")
    reader_version: int | None = flag(
        None, "how rows become prompts and answers; 1 is as in the first releases, faults included",
        at_least(1), unset="the latest for a new run, else the checkpoint's")
    reward_column: str | None = flag(
        None, "column of the tests or the schema; a.b is the field b in column a",
        unset="recognised by name")
    image_column: str | None = flag(
        None, "column of the images, or several with commas between them; none trains on the text "
        "alone", unset="recognised by name")


@dataclass(frozen=True)
class ToolConfig(BaseConfig):
    """Tools, and the limits of an episode. One that is not given is the checkpoint's"""

    tools: list[str] | None = flag(
        None, "functions that the model may call, as FILE.py:FUNCTION or MODULE:FUNCTION; none "
        "drops the checkpoint's", unset="none", options={"action": "extend"})
    environment: str | None = flag(
        None, "FILE.py:CLASS, made for each episode: it has reset(**row), public methods that are "
        "tools, and perhaps get_reward()", unset="none")
    max_turns: int | None = flag(
        None, "most turns of the model in an episode, its answer included", at_least(1), unset="8")
    max_episode_tokens: int | None = flag(
        None, "most tokens in a whole conversation; a turn starts only with room for "
        "--max_new_tokens", at_least(2), unset="8192")
    max_result_characters: int | None = flag(
        None, "a tool's result is cut off after this many characters", at_least(1), unset="4000")
    tool_timeout: float | None = flag(
        None, "seconds that a call, or an agent between requests, may take before its episode "
        "ends; 0 is no limit", non_negative, unset="60")
    tool_workers: int | None = flag(
        None, "how many calls run at once, in threads; 0 runs them in turn on the main thread. "
        "With --agent, how many episodes do", at_least(0),
        unset="1 for plain tools, and otherwise 256")
    agent: str | None = flag(
        None, "FILE.py:FUNCTION, an agent f(client, row) that calls the model through an `openai` "
        "client, and returns the reward, or text for --reward; none drops the checkpoint's",
        unset="none")


@dataclass(frozen=True)
class RewardConfig(BaseConfig):
    """Slow rewards"""

    reward_workers: int = flag(
        1, "how many reward calls run at once, in processes or threads; 1 sets no limit on async "
        "calls or math", at_least(1))
    reward_timeout: float = flag(
        0.0, "seconds after which a reward call is stopped, and its sample left unscored; 0 is no "
        "limit", non_negative)
