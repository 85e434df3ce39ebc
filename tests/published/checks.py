"""The checks for one model. Each check starts its own server, so that a crash fails only that check."""

import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from published.cases import DRAFT_CASES, ChatCase
from published.catalog import Drafter, Entry
from published.download import ModelDownloader
from support.server import Json, Server, extract_choices
from support.tokenization import SAMPLE_TEXTS, make_long_words, make_mixed_script_texts

MAX_OUTPUT_TOKENS = 64
MAX_SPECULATIVE_OUTPUT_TOKENS = 128
TOP_LOGPROBS = 20  # the chat route's maximum


@dataclass
class CheckResult:
    passed: bool
    detail: str


class ModelChecker:
    """Downloads a model and checks it against its transformers reference."""

    def __init__(self, entry: Entry, downloader: ModelDownloader) -> None:
        self.entry, self.downloader = entry, downloader
        directory = downloader.download(entry.repository)[0]
        self.model, *mmproj = downloader.download(entry.gguf or entry.repository)
        self.flags = [*entry.flags, *(f"--mmproj={path}" for path in mmproj)]

        from published.reference import Reference  # imported after the download, because importing torch takes seconds

        # The chat templates of the directory and the GGUF file can differ, so the reference uses the one under test.
        self.reference = Reference(directory, _read_chat_template(self.model) if entry.gguf else None)

    def make_server(self, *flags: object) -> Server:
        return Server(self.model, "-t", -1, "-c", 8192, *self.flags, *flags)

    def check_token_ids(self) -> CheckResult:
        tokenizer = self.reference.tokenizer
        # EOS separates the texts, so one request tokenizes each of them independently.
        text = tokenizer.eos_token.join(SAMPLE_TEXTS + make_mixed_script_texts(5000, seed=5) + make_long_words(10000))
        expected = tokenizer(text, verbose=False)["input_ids"]
        with self.make_server() as server:
            actual = server.post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]
            decoded = server.post("/detokenize", {"tokens": expected})["content"]
        if actual != expected:
            to_tokens = tokenizer.convert_ids_to_tokens
            return CheckResult(False, _format_difference(to_tokens(actual), to_tokens(expected), radius=4))
        if decoded != (expected_text := tokenizer.decode(expected, clean_up_tokenization_spaces=False)):
            return CheckResult(False, f"decoding {_format_difference(decoded, expected_text, radius=20)}")
        return CheckResult(True, f"{len(expected):,} token IDs and their decoded text match")

    def check_output(self, case: ChatCase) -> CheckResult:
        """Compares logprobs on the tokens that Runnel generated, so that a near tie cannot make the outputs diverge."""
        prompt, request = self.reference.render_prompt(case), case.make_request()
        with self.make_server() as server:
            text = server.post("/apply-template", request)["prompt"]
            budget = self.entry.reasoning_tokens
            limits = {"reasoning_budget_tokens": budget, "max_tokens": (budget or 0) + MAX_OUTPUT_TOKENS}
            response = server.chat(request | limits, logprobs=True, top_logprobs=TOP_LOGPROBS)
        if text != prompt.text:
            return CheckResult(False, f"the prompt {_format_difference(text, prompt.text, radius=30)}")
        if (count := response["usage"]["prompt_tokens"]) != (expected_count := prompt.inputs["input_ids"].numel()):
            return CheckResult(False, f"the prompt has {count} tokens; expected {expected_count}")

        choice = extract_choices(response)[0]
        steps = choice["logprobs"]
        rows = self.reference.compute_logprobs(prompt, [step["id"] for step in steps])
        errors = [
            top["logprob"] - row[top["id"]]
            for step, row in zip(steps, rows, strict=True)
            for top in step["top_logprobs"]
        ]
        error = float(np.sqrt(np.mean(np.square(errors))))
        detail = f"logprob RMS error {error:.4f} (maximum {self.entry.tolerance}) over {len(steps)} tokens"
        matches_pattern = True
        if case.expected:
            output = _format_choice(choice)
            matches_pattern = re.search(case.expected, output) is not None
            detail += f"; {output[:60]!r}" if matches_pattern else f"; {output!r} does not match {case.expected}"
        return CheckResult(error <= self.entry.tolerance and matches_pattern, detail)

    def check_drafter(self, drafter: Drafter) -> CheckResult:
        def generate_outputs(server: Server) -> list[list[Json]]:
            return [
                extract_choices(
                    server.chat(case.make_request(), max_tokens=MAX_SPECULATIVE_OUTPUT_TOKENS, logprobs=True)
                )
                for case in DRAFT_CASES
            ]

        with self.make_server("-md", self.downloader.download(drafter.repository)[0], "--spec-fixed") as server:
            speculative_outputs = generate_outputs(server)
            metrics = server.get_metrics()
        with self.make_server("--spec-type", "none") as server:
            is_unchanged = generate_outputs(server) == speculative_outputs
        accept_length, draft_count = metrics["runnel_accept_length"], metrics["llamacpp:spec_decode_num_drafts_total"]
        detail = (
            f"accept length {accept_length:.2f} (minimum {drafter.min_accept_length}) over {draft_count:.0f} drafts; "
        )
        detail += "output unchanged" if is_unchanged else "speculative decoding changed the output"
        return CheckResult(accept_length >= drafter.min_accept_length and is_unchanged, detail)


def _read_chat_template(file: Path) -> str | None:
    field = gguf.GGUFReader(file).get_field("tokenizer.chat_template")
    return field.contents() if field else None


def _format_choice(choice: Json) -> str:
    return ", ".join(f"{name}({arguments})" for name, arguments in choice["calls"]) or str(choice["content"])


def _format_difference(actual: str | list[str], expected: str | list[str], radius: int) -> str:
    common_length = min(len(actual), len(expected))
    index = next((i for i in range(common_length) if actual[i] != expected[i]), common_length)
    excerpt = slice(max(0, index - radius), index + radius)
    return f"differs at index {index}: {actual[excerpt]!a}; expected {expected[excerpt]!a}"
