"""The `model` section: the model to train, its LoRA adapter, and its precision and memory settings."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sapwood.config.section import Section, Url, VariableName


class LoraSettings(Section):
    """Settings of the LoRA adapter (https://arxiv.org/abs/2106.09685)."""

    rank: int = Field(default=16, ge=1, le=4096)
    """The LoRA rank."""
    alpha: float = Field(default=32, gt=0)
    """The LoRA alpha. Updates are scaled by alpha / rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Target modules and expert tensors, by name suffix; null is all linear layers but the output head."""


class ImageSettings(Section):
    """Image preprocessing settings of a vision-language model."""

    urls: bool = False
    """Download the images that messages give by an http or https URL."""
    max_pixels: int = Field(default=1_000_000, ge=1024)
    """Larger images are scaled down to this many pixels before the model's own preprocessing."""
    processor: dict[str, Any] = {}
    """Settings of the model's image processor, such as `do_image_splitting: false`."""


class ExpertSettings(Section):
    """Routing settings of a mixture-of-experts (MoE) model."""

    replay: bool = True
    """Routing replay: train each token through the experts that it was routed to when sampled."""
    balance: float = Field(default=0, ge=0)
    """The weight of the auxiliary load-balancing loss."""


class ModelSettings(Section):
    """Settings of the language model that is trained or evaluated."""

    name: str = Field(min_length=1)
    """A Hugging Face model name, or the folder of a model, an earlier run or a PEFT adapter."""
    revision: str | None = Field(default=None, min_length=1)
    """A branch, tag or commit of a model on the Hub. A run records the commit, and stays pinned to it."""
    lora: LoraSettings | None = LoraSettings()
    """The LoRA adapter to train; null is full fine-tuning."""
    adapter: str | None = None
    """A folder with a PEFT LoRA adapter to start from. It must have the rank and alpha of `lora`."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$")
    """The torch device: auto, cpu, mps, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of computation and of frozen weights; auto is a GPU's half precision, else float32."""
    quantize: Literal["nf4"] | None = None
    """Quantize the frozen linear layers to 4 bits, as in QLoRA."""
    checkpointing: Literal["auto"] | bool = "auto"
    """Gradient checkpointing; auto checkpoints as few layers as it takes for a micro-batch to fit."""
    offload: list[Literal["activations", "optimizer", "parameters"]] = []
    """What to offload until it is needed: from a GPU to CPU memory, or from a CPU to disk."""
    context: int | None = Field(default=None, ge=2)
    """The context length, in tokens of prompt and reply together; null is the model's own limit."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    base_url: Url | None = None
    """For evaluation only: an OpenAI-compatible endpoint that serves `name`, in place of local weights."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the endpoint's key; null sends `OPENAI_API_KEY` to OpenAI alone."""
    attention: Literal["auto", "flex", "tree", "plain"] = "auto"
    """tree and flex (FlexAttention) compute shared prefixes once; plain computes each sequence alone."""
    experts: ExpertSettings = ExpertSettings()
    """Routing in a mixture-of-experts (MoE) model."""
    images: ImageSettings = ImageSettings()
    """Image preprocessing for a vision-language model."""

    @property
    def default_lr(self) -> float:
        """The default learning rate, which is higher for LoRA than for full fine-tuning."""
        return 1e-4 if self.lora else 1e-5

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.lora is None and (self.quantize or "parameters" in self.offload):
            raise ValueError("only frozen weights can be quantized or offloaded. Set model.lora.")
        if self.quantize and "parameters" in self.offload:
            raise ValueError("quantized weights cannot be offloaded. Keep one of the two.")
        if self.checkpointing is False and {"activations", "parameters"} & {*self.offload}:
            raise ValueError("offloading activations or parameters needs checkpointing, which is false.")
        if self.lora is None and self.adapter:
            raise ValueError("an adapter to start from needs model.lora, which is null.")
        return self
