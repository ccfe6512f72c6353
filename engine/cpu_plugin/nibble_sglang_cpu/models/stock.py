"""SGLang's own classes, unchanged, for the architectures that nibble trains."""

from sglang.srt.models.glm4_moe import GlmMoeDsaForCausalLM
from sglang.srt.models.granitemoe import GraniteMoeForCausalLM
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

EntryClass = [GlmMoeDsaForCausalLM, GraniteMoeForCausalLM, LlamaForCausalLM, Qwen3MoeForCausalLM]
