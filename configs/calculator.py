"""Tool use: the model writes <calc>48*17</calc>, and is given the result before it goes on. See calculator.yaml."""

import ast
import operator
import re

EXAMPLE = "Q: What is 12 times 34?\nA: <calc>12*34</calc> = 408. The answer is 408.\n\n"
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression):
    """The model's text is parsed, and never run."""

    def value(node):
        match node:
            case ast.Constant(value=int() | float()):
                return node.value
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp() if type(node.op) in OPERATORS:
                return OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    try:
        return f"{value(ast.parse(expression.strip()[:200], mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "error"


async def generate(args, sample, sampling_params):
    sample.tokens = args.tokenizer.encode(f"{EXAMPLE}Q: {sample.prompt}\nA:", add_special_tokens=False)
    sample.tool_calls = 0  # Stored with the sample, and seen by the reward.
    while True:
        room = sampling_params["max_new_tokens"] - sample.effective_response_length
        params = sampling_params | {"max_new_tokens": room, "stop": ["</calc>", "\n\n"]}
        output = await args.generate({"input_ids": sample.tokens, "sampling_params": params})
        meta = output["meta_info"]
        log_probs = [entry[0] for entry in meta["output_token_logprobs"]]
        sample.append_response_tokens(
            args, tokens=output["output_ids"], log_probs=log_probs, meta_info=meta, text=output["text"]
        )
        if meta["finish_reason"].get("matched") != "</calc>" or sample.tool_calls == args.max_tool_calls:
            return sample
        sample.tool_calls += 1
        result = f" = {calculate(output['text'].partition('</calc>')[0].rpartition('<calc>')[2])}."
        tokens = args.tokenizer.encode(result, add_special_tokens=False)
        sample.append_response_tokens(args, tokens=tokens, trainable=False, text=result)


def score(args, sample):
    answer = re.search(r"answer is (-?\d+)", sample.response)
    right = answer is not None and answer[1] == str(sample.label)
    return {"score": float(right), "tool_calls": sample.tool_calls}
