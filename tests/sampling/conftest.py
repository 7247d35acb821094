import numpy as np
import pytest
import torch

import seqloom as sl


class Host:
    """Where a test's logits go, and how a row fails there."""

    most_steps, examples, large_vocabs = 10**6, 450, (50_257, 151_936, 262_144)
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

    def put(self, values):
        return values if torch.is_tensor(values) else np.asarray(values, np.float32)

    def get(self, result):
        return result.cpu().numpy() if torch.is_tensor(result) else result

    def assert_fails(self, sampler, logits, message, **call):
        with pytest.raises(sl.SeqloomError, match=message):
            sampler(logits, **call)


@pytest.fixture(scope="module", params=["cpu"])
def device(request):
    return Host()
