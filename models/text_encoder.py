"""A frozen BERT encoder."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

_SIZES = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size max_position_embeddings "
    "type_vocab_size layer_norm_eps hidden_act"
).split()


def frozen_bert(config: Mapping[str, object]) -> nn.Module:
    """Untrained, from a hub model's config.json. It has no dropout, so training mode does not change its output."""
    from transformers import BertConfig, BertModel

    sizes = {name: config[name] for name in _SIZES if name in config}
    settings = BertConfig.from_dict({**sizes, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    return cast(nn.Module, BertModel(settings, add_pooling_layer=False)).requires_grad_(False)


@torch.no_grad()
def encode_tokens(bert: nn.Module, tokens_ST: Tensor) -> Tensor:
    """[sentences, tokens] ids, 0 for padding -> [sentences, tokens, width]."""
    # In four dimensions, or the library would read the mask back from the device to see whether it is needed.
    mask = torch.where(tokens_ST == 0, -1e4, 0.0)[:, None, None]
    return cast(Tensor, bert(tokens_ST, attention_mask=mask).last_hidden_state)
