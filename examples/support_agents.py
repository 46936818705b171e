"""Support agents that settle complaints side by side, over shared orders and stock.

    python examples/support_agents.py --endpoint http://localhost:8000/v1 --model NAME
    python examples/support_agents.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The first asks an OpenAI-compatible endpoint, with OPENAI_API_KEY if that is set. The second loads
a Hugging Face model, and needs torch and transformers. Add --no-steps to see what replays cost
when no model call is reused.
"""

import argparse
import os
import re
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import requests

import anabranch as ab

Messages = list[dict[str, str]]

PRICES = {"kettle": 40, "lamp": 25}
STOCK = 2
COMPLAINTS = [
    "It arrived broken. Please replace it.",
    "It does not turn on. Can you replace it?",
    "I do not like it and want a refund.",
]
REPLY_TOKENS = 32


class Endpoint:
    def __init__(self, url: str, name: str) -> None:
        self.url, self.name = f"{url.rstrip('/')}/chat/completions", name
        self.session = requests.Session()
        if key := os.environ.get("OPENAI_API_KEY"):
            self.session.headers["Authorization"] = f"Bearer {key}"

    def complete(self, messages: Messages, choices: list[str]) -> tuple[str, int]:
        response = self.session.post(
            self.url, json={"model": self.name, "messages": messages}, timeout=120
        )
        response.raise_for_status()
        body = response.json()
        return body["choices"][0]["message"]["content"] or "", body["usage"]["total_tokens"]

    def close(self) -> None:
        self.session.close()


class LocalModel:
    def __init__(self, name: str) -> None:
        transformers = import_module("transformers")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self.lock = threading.Lock()  # A worker's branches share it.

    def complete(self, messages: Messages, choices: list[str]) -> tuple[str, int]:
        with self.lock:
            prompt = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            start = prompt["input_ids"].shape[1]
            spellings = [[*self.tokenizer.encode(c), self.tokenizer.eos_token_id] for c in choices]

            def allowed(_: int, tokens: Any) -> list[int]:
                """A small model rambles, so hold it to the choices."""
                said = tokens[start:].tolist()
                return [each[len(said)] for each in spellings if each[: len(said)] == said]

            [tokens] = self.model.generate(
                **prompt,
                max_new_tokens=REPLY_TOKENS,
                do_sample=False,
                prefix_allowed_tokens_fn=allowed if choices else None,
            )
            return self.tokenizer.decode(tokens[start:], skip_special_tokens=True), len(tokens)


Model = Endpoint | LocalModel
Ask = Callable[[Model, Messages, list[str]], str]


def ask_model(model: Model, messages: Messages, choices: list[str]) -> str:
    text, tokens = model.complete(messages, choices)
    ab.charge(tokens=tokens)
    return text.strip()


def pay_refund(bank: Path, order_id: str, amount: int) -> None:
    """An effect may be tried twice, so the key names the payment."""
    (bank / ab.idempotency_key()).write_text(f"{order_id} {amount}")


# The tools. They read and write the branch, so a replay runs them again on fresh state.


def lookup(b: ab.Branch, order_id: str, bank: Path) -> str:
    product = b[f"order/{order_id}"]["product"]
    in_stock = b.at_least(f"stock/{product}", 1)
    return f"The order is a {product}, which is {'in stock' if in_stock else 'sold out'}."


def replace(b: ab.Branch, order_id: str, bank: Path) -> str:
    order = b[f"order/{order_id}"]
    if not b.at_least(f"stock/{order['product']}", 1):
        return "It is sold out, so it cannot be replaced."
    b.add(f"stock/{order['product']}", -1)
    order["status"] = "replaced"
    return f"A new {order['product']} is on its way."


def refund(b: ab.Branch, order_id: str, bank: Path) -> str:
    order = b[f"order/{order_id}"]
    order["status"] = "refunded"
    b.after_commit(pay_refund, bank, order_id, PRICES[order["product"]])
    return f"${PRICES[order['product']]} is being refunded."


TOOLS = {"lookup": lookup, "replace": replace, "refund": refund}


def support(ask: Ask, model: Model, bank: Path, b: ab.Branch, ticket: tuple[str, str]) -> str:
    order_id, complaint = ticket
    order, unused = b[f"order/{order_id}"], list(TOOLS)
    messages = [{"role": "system", "content": "You settle complaints for a shop."}]
    news = f"A customer writes: {complaint}"
    if order["status"] != "delivered":
        news += f"\nThe order has already been {order['status']}."
    while order["status"] == "delivered":
        question = f"{news}\nWhich tool do you call? Answer with one word: {', '.join(unused)}."
        messages.append({"role": "user", "content": question})
        answer = ask(model, messages, unused)
        messages.append({"role": "assistant", "content": answer})
        tool = next((word for word in re.findall(r"\w+", answer.lower()) if word in unused), None)
        if tool is None:
            order["status"], news = "escalated", "A colleague will take over."
        else:
            unused.remove(tool)
            news = TOOLS[tool](b, order_id, bank)
    messages.append({"role": "user", "content": f"{news}\nWrite the customer a short apology."})
    reply = ask(model, messages, [])
    # Every agent wants the next case number, so agents that overlap are replayed.
    b["cases"] += 1
    b[f"case/{b['cases']:04}"] = {"order": order_id, "reply": reply}
    return f"order {order_id} {order['status']}: {reply!r}"


def faults(state: ab.Snapshot, tickets: int, bank: Path) -> list[str]:
    orders = {key.removeprefix("order/"): order for key, order in state.scan("order/").items()}
    found = []
    for product in PRICES:
        sent = list(orders.values()).count({"product": product, "status": "replaced"})
        if state[f"stock/{product}"] != STOCK - sent:
            found.append(f"{sent} of {product} sent, but {state[f'stock/{product}']} left")
    owed = [f"{id} {PRICES[o['product']]}" for id, o in orders.items() if o["status"] == "refunded"]
    paid = [payment.read_text() for payment in bank.iterdir()]
    if sorted(paid) != sorted(owed):
        found.append(f"refunds owed: {owed}, paid: {paid}")
    if not state["cases"] == len(state.scan("case/")) == tickets:
        found.append(f"{tickets} tickets, but {len(state.scan('case/'))} cases")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", required=True, help="its name at the endpoint or on the hub")
    parser.add_argument("--endpoint", help="the base URL of an OpenAI-compatible API")
    parser.add_argument("--tickets", type=int, default=8)
    parser.add_argument("--no-steps", action="store_true", help="pay again on every replay")
    parser.add_argument("--address", help='a Ray cluster, or "inline"')
    args = parser.parse_args()

    model: Model = ab.resource(
        lambda: Endpoint(args.endpoint, args.model) if args.endpoint else LocalModel(args.model)
    )
    ask = ask_model if args.no_steps else ab.step(ask_model)
    # Some customers write twice, and must not be refunded twice.
    orders = max(args.tickets * 3 // 4, 1)
    tickets = [(str(n % orders), COMPLAINTS[n % len(COMPLAINTS)]) for n in range(args.tickets)]
    initial: dict[str, Any] = {"cases": 0, **{f"stock/{product}": STOCK for product in PRICES}}
    for n in range(orders):
        initial[f"order/{n}"] = {
            "product": "kettle" if n % 4 < 3 else "lamp",
            "status": "delivered",
        }

    with tempfile.TemporaryDirectory() as folder:
        bank, log = Path(folder, "bank"), Path(folder, "shop.db")
        bank.mkdir()
        rules = [ab.Rule("stock/", at_least=0)]
        # One worker, so that a local model is loaded once.
        with ab.open(log, address=args.address, initial=initial, rules=rules, workers=1) as rt:
            for outcome in rt.map(partial(support, ask, model, bank), tickets):
                print(outcome.unwrap())
        # Closing has waited for the refunds.
        with ab.open(log, address="inline") as rt:
            stats, found = rt.stats(), faults(rt.snapshot(), len(tickets), bank)
    print(f"replays: {stats.replays}, model calls: {stats.steps_run}, reused: {stats.steps_reused}")
    for name, cost in ("spent", stats.spent), ("wasted", stats.wasted), ("saved", stats.saved):
        print(f"tokens {name}: {cost.get('tokens', 0):.0f}")
    if found:
        raise SystemExit("The books do not balance: " + "; ".join(found))
    print("The books balance.")


if __name__ == "__main__":
    main()
