"""Answers a question from a file of passages, one per line: embeds, reranks and generates through one server.

runnel serve --models-dir models  # which holds embedder.gguf, reranker.gguf and generator.gguf
python3 answer_from_documents.py passages.txt "Who wrote the first program?"
"""

import argparse
from pathlib import Path
from typing import Any

from openai import OpenAI


def retrieve_passages(client: OpenAI, question: str, passages: list[str], count: int) -> list[str]:
    texts = [f"query: {question}", *(f"document: {passage}" for passage in passages)]
    query, *vectors = (item.embedding for item in client.embeddings.create(model="embedder", input=texts).data)
    # The vectors have unit length, so their dot product is the cosine similarity.
    similarities = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    return [passage for _, passage in sorted(zip(similarities, passages, strict=True), reverse=True)[:count]]


def rerank_passages(client: OpenAI, question: str, passages: list[str], count: int) -> list[str]:
    request = {"model": "reranker", "query": question, "documents": passages, "top_n": count}
    response = client.post("/rerank", body=request, cast_to=dict[str, Any])
    return [passages[result["index"]] for result in response["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("passages", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    args = parser.parse_args()
    client = OpenAI(base_url=args.url, api_key="none")

    passages = [line for line in args.passages.read_text("utf-8-sig").splitlines() if line.strip()]
    candidates = retrieve_passages(client, args.question, passages, 20)
    sources = "\n".join(rerank_passages(client, args.question, candidates, 3))
    prompt = f"Answer from these passages alone.\n\n{sources}\n\nQuestion: {args.question}"
    response = client.chat.completions.create(model="generator", messages=[{"role": "user", "content": prompt}])
    print(f"{response.choices[0].message.content}\n\nSources:\n{sources}")


if __name__ == "__main__":
    main()
