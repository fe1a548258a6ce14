"""The text model in float64 NumPy, one token at a time, from the release's own names.

It shares no code with the package, and favours plainness over speed.
"""

import numpy as np


class Reference:
    def __init__(self, config, weights):
        """`config` is a config.json in the release's layout, and `weights` its tensors by name."""
        self.config = config["text_config"]
        self.sparse = self.config["sparse_attention_config"]
        self.weights = {
            name.removeprefix("language_model.").removeprefix("model.").removesuffix(".weight"): value.astype(
                float
            )
            for name, value in weights.items()
        }
        self.history = {}
        self.position = 0

    def step(self, token):
        """Take one token and return the logits of the next."""
        x = self.weights["embed_tokens"][token]
        for layer in range(self.config["num_hidden_layers"]):
            name = f"layers.{layer}"
            sparse = self.sparse["sparse_attention_freq"][layer]
            x = x + self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", sparse)
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            if self.config["moe_layer_freq"][layer]:
                x = x + self._experts(normed, f"{name}.block_sparse_moe")
            else:
                x = x + self._mlp(normed, f"{name}.mlp")
        self.position += 1
        return self.weights["lm_head"] @ self._norm(x, "norm")

    def greedy(self, prompt, count):
        logits = [self.step(token) for token in prompt][-1]
        tokens = []
        for _ in range(count):
            tokens.append(int(logits.argmax()))
            logits = self.step(tokens[-1])
        return tokens

    def _norm(self, x, name):
        return (
            x
            / np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
            * (1 + self.weights[name])
        )

    def _heads(self, x, name):
        """Project, norm and rotate. Dimensions i and i + half are one complex number."""
        width, half = len(self.weights[f"{name}_norm"]), self.config["rotary_dim"] // 2
        heads = self._norm((self.weights[f"{name}_proj"] @ x).reshape(-1, width), f"{name}_norm")
        angles = self.position / self.config["rope_theta"] ** (np.arange(half) / half)
        turned = (heads[:, :half] + 1j * heads[:, half : 2 * half]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag, heads[:, 2 * half :]])

    def _remember(self, name, heads):
        """Every token's `heads` so far: [tokens, heads, dim]."""
        self.history[name] = np.concatenate([self.history.get(name, heads[None][:0]), heads[None]])
        return self.history[name]

    def _visible(self, scores):
        """Which keys lie in the blocks that one index head selects."""
        size = self.sparse["sparse_block_size"]
        best = np.maximum.reduceat(scores, np.arange(0, len(scores), size))
        best[-self.sparse["sparse_local_block"] :] = np.inf
        chosen = np.argsort(-best, kind="stable")[: self.sparse["sparse_topk_blocks"]]
        return np.isin(np.arange(len(scores)) // size, chosen)

    def _attention(self, x, name, sparse):
        queries = self._heads(x, f"{name}.q")
        count, dim = queries.shape
        keys = self._remember(f"{name}.k", self._heads(x, f"{name}.k"))
        values = self._remember(f"{name}.v", (self.weights[f"{name}.v_proj"] @ x).reshape(-1, dim))
        visible = [slice(None)]
        if sparse:
            index_keys = self._remember(f"{name}.index_k", self._heads(x, f"{name}.index_k"))[:, 0]
            visible = [self._visible(index_keys @ query) for query in self._heads(x, f"{name}.index_q")]
        mixed = []
        for head, query in enumerate(queries):
            group, rows = head * keys.shape[1] // count, visible[head * len(visible) // count]
            shares = np.exp(keys[rows, group] @ query / np.sqrt(dim))
            mixed.append(shares @ values[rows, group] / shares.sum())
        return self.weights[f"{name}.o_proj"] @ np.concatenate(mixed)

    def _mlp(self, x, name, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (self.weights[f"{name}.{part}"] for part in parts)
        limit = self.config["swiglu_limit"]
        g, u = np.minimum(gate @ x, limit), np.clip(up @ x, -limit, limit)
        return down @ ((u + 1) * g / (1 + np.exp(-self.config["swiglu_alpha"] * g)))

    def _experts(self, x, name):
        scores = 1 / (1 + np.exp(-self.weights[f"{name}.gate"] @ x))
        ranked = np.argsort(-scores - self.weights[f"{name}.e_score_correction_bias"], kind="stable")
        chosen = ranked[: self.config["num_experts_per_tok"]]
        routed = sum(scores[e] * self._mlp(x, f"{name}.experts.{e}", ("w1", "w3", "w2")) for e in chosen)
        shared = self._mlp(x, f"{name}.shared_experts")
        return routed / scores[chosen].sum() * self.config["routed_scaling_factor"] + shared
