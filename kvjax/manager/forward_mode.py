"""The kinds of forward pass, with SGLang's names and values."""

import enum


class ForwardMode(enum.IntEnum):
    """What a step does. The manager reports the first five; engines may use the rest."""

    EXTEND = 1
    """Prefill after any cached prefix."""
    DECODE = 2
    MIXED = 3
    IDLE = 4
    """No sequences: an empty data-parallel replica, or a warm-up."""
    TARGET_VERIFY = 5
    DRAFT_EXTEND = 6
    DRAFT_EXTEND_V2 = 7
    PREBUILT = 8
    """The KV arrived by transfer."""
    SPLIT_PREFILL = 9
    DLLM_EXTEND = 10

    def is_extend(self, include_draft_extend_v2: bool = False) -> bool:
        if self.is_draft_extend_v2():
            return include_draft_extend_v2
        return not (self.is_decode_or_idle() or self.is_prebuilt())

    def is_prefill(self) -> bool:
        return self.is_extend()

    def is_extend_without_speculative(self) -> bool:
        return self.is_extend() and not (self.is_target_verify() or self.is_draft_extend())

    def is_cuda_graph(self) -> bool:
        """Whether steps of this mode have fixed shapes, so that a captured graph can run them."""
        return self.is_decode_or_idle() or self.is_target_verify() or self.is_dllm_extend()

    def is_decode_or_idle(self) -> bool:
        return self.is_decode() or self.is_idle()

    def is_decode(self) -> bool:
        return self is ForwardMode.DECODE

    def is_mixed(self) -> bool:
        return self is ForwardMode.MIXED

    def is_idle(self) -> bool:
        return self is ForwardMode.IDLE

    def is_target_verify(self) -> bool:
        return self is ForwardMode.TARGET_VERIFY

    def is_draft_extend(self) -> bool:
        return self is ForwardMode.DRAFT_EXTEND

    def is_draft_extend_v2(self) -> bool:
        return self is ForwardMode.DRAFT_EXTEND_V2

    def is_prebuilt(self) -> bool:
        return self is ForwardMode.PREBUILT

    def is_split_prefill(self) -> bool:
        return self is ForwardMode.SPLIT_PREFILL

    def is_dllm_extend(self) -> bool:
        return self is ForwardMode.DLLM_EXTEND
