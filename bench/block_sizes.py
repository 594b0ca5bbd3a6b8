"""The blocks that `bench.blocks` measures, and the least that their glue must move."""

from __future__ import annotations

from dataclasses import dataclass, replace

DEPTH = 2
TEXT_TOKENS = 512  # that Wan attends to


@dataclass(frozen=True)
class Block:
    family: str
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    batch: tuple[int, int] = (4, 2048)
    experts: tuple[int, int] = (0, 0)  # how many there are, and how many a token goes to

    @property
    def in_transformers(self) -> bool:
        return self.family not in ("dinov2", "wan")

    @property
    def in_jax(self) -> bool:
        return self.family in ("llama", "qwen3", "gemma3_text")

    def tiny(self, fp8: bool = False) -> Block:
        experts = (4, 2) if self.experts[0] else (0, 0)
        width, mlp = (128, 256) if fp8 else (48, 64)
        return replace(
            self,
            width=width,
            mlp=mlp,
            heads=2,
            kv_heads=2,
            head_size=width // 2,
            batch=(2, 8),
            experts=experts,
        )

    @property
    def least_bytes(self) -> int:
        """Forward and backward in bf16, with one pass between each two matmuls.

        An add and its norm move 4 arrays forward. Backward they move 3, a gradient from each matmul that
        reads the norm, and 2 more if the branch is scaled or has a norm of its own.
        """
        width, chosen = self.width, self.experts[1]
        if self.family == "dinov2":  # the gradients of q, k and v are also joined
            return self._bytes(2 * (4 + 6) * width + 6 * width + 5 * self.mlp)
        if self.family == "wan":  # three adds, and norms on q, k and the second q
            return self._bytes((3 * 4 + 8 + 6 + 5) * width + 3 * 5 * width + 5 * self.mlp)
        norms = (2 * 4 + 6 + 5 + 4 * (self.family == "gemma3_text")) * width
        ropes = (4 if self.family == "llama" else 5) * (self.heads + self.kv_heads) * self.head_size
        routing = (5 * chosen + 4) * width if chosen else 0
        last_add = 2 * width // DEPTH
        return self._bytes(norms + ropes + 8 * self.mlp * max(chosen, 1) + routing + last_add)

    def _bytes(self, elements_per_token: int) -> int:
        return 2 * DEPTH * self.batch[0] * self.batch[1] * elements_per_token


BLOCKS = {
    "Llama 3 8B": Block("llama", 4096, 14336, 32, 8, 128),
    "Qwen3 1.7B": Block("qwen3", 2048, 6144, 16, 8, 128),
    "Gemma 3 4B": Block("gemma3_text", 2560, 10240, 8, 4, 256),
    "DINOv2-L": Block("dinov2", 1024, 4096, 16, 16, 64, (64, 257)),
    "Wan 1.3B": Block("wan", 1536, 8960, 12, 12, 128, (2, 4096)),
    "Qwen3-30B-A3B": Block("qwen3_moe", 2048, 768, 32, 4, 128, experts=(128, 8)),
}
