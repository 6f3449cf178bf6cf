import torch

from memcap_ray.core.config import load_config
from memcap_ray.models.config import ImapConfig
from memcap_ray.models.decoder import PHRASE_WORDS, Captions, Regions
from memcap_ray.models.imap.model import Imap
from memcap_ray.recipe import RunConfig
from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS


def test_one_training_step_at_the_papers_sizes():
    config = load_config(RunConfig, "imap_stanford")
    assert config.model.imap == ImapConfig()
    vocabulary, region_width, count = 4000, 4096, config.encoder.max_regions
    torch.manual_seed(0)
    model = Imap(config.model.imap, vocabulary, region_width)
    vectors_BMD = torch.randn(1, count, region_width).relu()
    phrases_BMP = torch.randint(len(SPECIAL_TOKENS), vocabulary, (1, count, PHRASE_WORDS))
    regions = Regions(vectors_BMD, torch.ones(1, count, dtype=torch.bool), vectors_BMD.mean(1), phrases_BMP)
    tokens_LT = torch.randint(len(SPECIAL_TOKENS), vocabulary, (config.model.max_sentences, config.model.max_words + 1))
    tokens_LT[:, -1], tokens_LT[-1, -1] = BREAK, END
    assert (count, *tokens_LT.shape) == (50, 6, 31)

    optimiser = torch.optim.Adam(model.parameters(), config.train.learning_rate, fused=True)
    model.loss(regions, Captions.collate([[tokens_LT.flatten().tolist()]])).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())

    first_sentence = Captions.collate([[tokens_LT[0].tolist()]])
    with torch.no_grad():
        before = model.eval().loss(regions, first_sentence)
        optimiser.step()
        assert model.loss(regions, first_sentence) < before
