"""Computes reference prompts and logprobs for a model directory with transformers, in float32."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from published.cases import ChatCase
from support.models_random import Floats
from support.parity import load_image_processor, load_transformers_model
from support.server import Json, make_user_request

transformers.logging.disable_progress_bar()


@dataclass
class Prompt:
    text: str
    inputs: Json  # model inputs: `input_ids` of shape (1, tokens), and pixel values if there is an image


class Reference:
    def __init__(self, directory: Path, template: str | None = None) -> None:
        """`template` overrides the chat template in `directory`."""
        self.directory, self.template = directory, template
        # PreTrainedTokenizerFast uses tokenizer.json unchanged; AutoTokenizer may substitute another pre-tokenizer.
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
        config = transformers.AutoConfig.from_pretrained(directory)
        self.supports_images = hasattr(config, "vision_config")
        self.processor: Any = self.tokenizer
        if config.model_type == "lfm3_vl":
            parts = load_image_processor(directory), self.tokenizer, transformers.Qwen3VLVideoProcessor()
            self.processor = transformers.Lfm3VlProcessor(*parts, self.tokenizer.chat_template)
        elif self.supports_images:
            self.processor = transformers.AutoProcessor.from_pretrained(directory)

    def render_prompt(self, case: ChatCase) -> Prompt:
        parts = [*([{"type": "image"}] if case.image else []), {"type": "text", "text": case.text}]
        text = self.processor.apply_chat_template(
            make_user_request(parts if self.supports_images else case.text)["messages"],
            tools=case.tools,
            chat_template=self.template,
            add_generation_prompt=True,
            tokenize=False,
        )
        image_inputs = {"images": [case.image]} if case.image else {}
        inputs = self.processor(text=text, **image_inputs, add_special_tokens=False, return_tensors="pt")
        return Prompt(text, {name: inputs[name] for name in inputs.keys() - {"attention_mask", "token_type_ids"}})

    def load_model(self) -> Any:
        """Loads the model on each call, so that its float32 weights and Runnel's are never in memory together."""
        model, loading_info = load_transformers_model(self.directory)
        if loading_info["missing_keys"]:
            raise RuntimeError(
                f"transformers randomly initialized the missing weights {sorted(loading_info['missing_keys'])}"
            )
        return model

    def compute_logprobs(self, prompt: Prompt, output_ids: list[int]) -> Floats:
        """Returns the logprobs at each position of `output_ids`, with shape (tokens, vocabulary)."""
        inputs = append_output_tokens(prompt, output_ids)
        logits = self.load_model()(**inputs, logits_to_keep=len(output_ids), use_cache=False).logits
        logprobs: Floats = logits[0].log_softmax(-1).numpy()
        return logprobs


def append_output_tokens(prompt: Prompt, output_ids: list[int]) -> Json:
    """Returns the model inputs whose last positions predict `output_ids`."""
    return prompt.inputs | {"input_ids": torch.tensor([prompt.inputs["input_ids"][0].tolist() + output_ids[:-1]])}
