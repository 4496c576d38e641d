"""What a beam search can add to its scores: n-gram models, hot words, or a model of your own."""

from jrnn.scorers._hot_words import HotWords
from jrnn.scorers._ngram import NGram
from jrnn.scorers._phrases import Phrases
from jrnn.scorers._scorer import Scorer
from jrnn.scorers._word_ngram import WordNGram

__all__ = ["HotWords", "NGram", "Phrases", "Scorer", "WordNGram"]
