"""Builds an LFM2 model with hand-constructed weights that generates a fixed text.

Each channel of the residual stream is a register. One register stores a large constant, which makes every RMS norm
nearly the identity and serves as a bias. Convolution layers copy the bits of the last few token IDs into registers. The
attention layer finds the last user or tool message and stores its role. Each neuron of the last feed-forward block
activates on one n-gram of the script and raises the logit of the next token.
"""

from dataclasses import dataclass

import numpy as np

from support.models_random import Floats, Model, make_lfm2_config
from support.models_tokenizer import EOS, PADDED_VOCAB_SIZE, get_tokenizer

_ID_BITS = (PADDED_VOCAB_SIZE - 1).bit_length()
_CONSTANT_VALUE = 1000.0  # the constant register's value
_GATE_SCALE = 30.0  # silu(30) is 30 and silu(-30) is 0
_HEAD_SIZE = 64

# Register indices. History slot n stores the ID of the token n positions back, as _ID_BITS values of +1 or -1.
_CONSTANT, _STARTS_TURN, _STARTS_TOOL_TURN, _AFTER_TOOL, _HISTORY = range(5)


@dataclass
class _Rule:
    after_tool: bool
    context: list[int]
    next_token: int
    weight: float

    def matches(self, tokens: list[int]) -> bool:
        return not self.context or tokens[-len(self.context) :] == self.context


def _encode_text(text: str) -> list[int]:
    return list(get_tokenizer().encode(text, add_special_tokens=False).ids)


def _to_signed_bits(token: int) -> list[float]:
    return [1.0 if token >> bit & 1 else -1.0 for bit in range(_ID_BITS)]


def _get_history_slot(distance: int) -> slice:
    return slice(_HISTORY + distance * _ID_BITS, _HISTORY + (distance + 1) * _ID_BITS)


def _is_ambiguous(script: list[int], window: int) -> bool:
    next_tokens: dict[tuple[int, ...], int] = {}
    return any(
        next_tokens.setdefault(tuple(script[index - window : index]), script[index]) != script[index]
        for index in range(window, len(script))
    )


def _make_rules(script: list[int], window: int, after_tool: bool) -> list[_Rule]:
    """Returns one rule per distinct context in `script`.

    The first rules have short contexts and can match again later, so each rule's weight exceeds the total weight of the
    earlier rules that match its context.
    """
    rules: list[_Rule] = []
    for index, token in enumerate(script):
        context = script[max(0, index - window) : index]
        if all(rule.context != context for rule in rules):
            competing_weight = sum(rule.weight for rule in rules if rule.matches(context))
            rules.append(_Rule(after_tool, context, token, 1 + 2 * competing_weight))
    return rules


class _WeightBuilder:
    def __init__(self, hidden_size: int, neuron_count: int) -> None:
        self.hidden_size, self.neuron_count = hidden_size, neuron_count
        self.tensors: dict[str, Floats] = {}

    def add_zeros(self, name: str, *shape: int) -> Floats:
        return self.tensors.setdefault(f"{name}.weight", np.zeros(shape, np.float32))

    def add_identity_norm(self, name: str) -> None:
        self.add_zeros(name, self.hidden_size)[:] = _CONSTANT_VALUE / self.hidden_size**0.5

    def add_feed_forward(self, layer: str) -> tuple[Floats, Floats]:
        """Returns the gate and down matrices. A neuron outputs 1 when its gate input is _GATE_SCALE."""
        self.add_identity_norm(f"{layer}.operator_norm")
        self.add_identity_norm(f"{layer}.ffn_norm")
        up = self.add_zeros(f"{layer}.feed_forward.w3", self.neuron_count, self.hidden_size)
        up[:, _CONSTANT] = 1 / (_CONSTANT_VALUE * _GATE_SCALE)
        gate = self.add_zeros(f"{layer}.feed_forward.w1", self.neuron_count, self.hidden_size)
        return gate, self.add_zeros(f"{layer}.feed_forward.w2", self.hidden_size, self.neuron_count)

    def add_delay_convolution(self, layer: str, source: int) -> None:
        """Adds a convolution that fills the two history slots after slot `source`."""
        in_proj = self.add_zeros(f"{layer}.conv.in_proj", 3 * self.hidden_size, self.hidden_size)
        kernel = self.add_zeros(f"{layer}.conv.conv", self.hidden_size, 1, 3)
        in_proj[: 2 * self.hidden_size, _CONSTANT] = 1 / _CONSTANT_VALUE  # sets both gates to 1
        for distance in (1, 2):
            destination = _get_history_slot(source + distance)
            in_proj[2 * self.hidden_size :][destination, _get_history_slot(source)] = np.eye(_ID_BITS)
            kernel[destination, 0, 2 - distance] = 1
        self.add_zeros(f"{layer}.conv.out_proj", self.hidden_size, self.hidden_size)[:] = np.eye(self.hidden_size)

    def add_role_attention(self, layer: str) -> None:
        """Adds the attention layer that sets _AFTER_TOOL.

        The start of a turn scores about 4000 * (1 - sin(distance / 2400)); every other position scores 0.
        """
        # RoPE pair indices: pair 18 rotates by 1/2400 radians per token; pairs 30 and 31 barely rotate.
        decay_pair, constant_pair, norm_pair = 18, 31, 30
        query = self.add_zeros(f"{layer}.self_attn.q_proj", self.hidden_size, self.hidden_size)
        key, value = (
            self.add_zeros(f"{layer}.self_attn.{projection}_proj", _HEAD_SIZE, self.hidden_size) for projection in "kv"
        )
        query[[decay_pair + _HEAD_SIZE // 2, constant_pair], _CONSTANT] = 1 / _CONSTANT_VALUE
        key[[decay_pair, constant_pair], _STARTS_TURN] = 1
        key[norm_pair, [_CONSTANT, _STARTS_TURN]] = 1 / _CONSTANT_VALUE, -1
        value[0, _STARTS_TOOL_TURN] = 1
        self.add_zeros(f"{layer}.self_attn.out_proj", self.hidden_size, self.hidden_size)[_AFTER_TOOL, 0] = 1
        for projection in "qk":
            self.add_zeros(f"{layer}.self_attn.{projection}_layernorm", _HEAD_SIZE)[:] = 32


def _set_gate_pattern(gate: Floats, context: list[int]) -> None:
    """Sets a neuron's gate input to _GATE_SCALE if the last tokens equal `context`, else to -_GATE_SCALE or less."""
    for distance, token in enumerate(reversed(context)):
        gate[_get_history_slot(distance)] = _GATE_SCALE * np.array(_to_signed_bits(token))
    gate[_CONSTANT] = _GATE_SCALE * (1 - len(context) * _ID_BITS) / _CONSTANT_VALUE


def build_scripted_model(output: str, after_tool: str) -> Model:
    scripts = [_encode_text(text.removesuffix(EOS) + EOS) for text in (output, after_tool)]
    window = 5
    while any(_is_ambiguous(script, window) for script in scripts):
        window += 2
    rules = _make_rules(scripts[0], window, after_tool=False) + _make_rules(scripts[1], window, after_tool=True)
    output_registers = {
        token: _get_history_slot(window).start + i for i, token in enumerate(sorted({*scripts[0], *scripts[1]}))
    }
    hidden_size, neuron_count = (
        -(-size // _HEAD_SIZE) * _HEAD_SIZE for size in (max(output_registers.values()) + 1, len(rules))
    )
    convolution_count = window // 2
    builder = _WeightBuilder(hidden_size, neuron_count)

    embedding = builder.add_zeros("model.embed_tokens", PADDED_VOCAB_SIZE, hidden_size)
    embedding[:, _CONSTANT] = _CONSTANT_VALUE
    embedding[:, _get_history_slot(0)] = [_to_signed_bits(token) for token in range(PADDED_VOCAB_SIZE)]
    for index in range(convolution_count):
        builder.add_delay_convolution(f"model.layers.{index}", source=2 * index)
        gate, down = builder.add_feed_forward(f"model.layers.{index}")
    for neuron, role in enumerate(("user", "tool")):
        _set_gate_pattern(gate[neuron], _encode_text(f"<|im_start|>{role}"))
        down[[_STARTS_TURN, _STARTS_TOOL_TURN], neuron] = 1, role == "tool"

    builder.add_role_attention(f"model.layers.{convolution_count}")
    gate, down = builder.add_feed_forward(f"model.layers.{convolution_count}")
    lm_head = builder.add_zeros("lm_head", PADDED_VOCAB_SIZE, hidden_size)
    for neuron, rule in enumerate(rules):
        _set_gate_pattern(gate[neuron], rule.context)
        gate[neuron, _AFTER_TOOL] = 2 * _GATE_SCALE * (1 if rule.after_tool else -1)
        gate[neuron, _CONSTANT] -= 2 * _GATE_SCALE * rule.after_tool / _CONSTANT_VALUE
        down[output_registers[rule.next_token], neuron] = rule.weight
        lm_head[rule.next_token, output_registers[rule.next_token]] = 40
    builder.add_identity_norm("model.embedding_norm")

    config = make_lfm2_config(hidden_size // _HEAD_SIZE, 1, ["conv"] * convolution_count + ["full_attention"])
    config |= {"hidden_size": hidden_size, "intermediate_size": neuron_count, "tie_word_embeddings": False}
    return Model(config, builder.tensors)
