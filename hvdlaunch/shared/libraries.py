"""Libraries that a host may import once, for all of its ranks.

None of them asks for its rank or starts a connection when it is imported.
"""

TENSORFLOW = ("tensorflow", "tf_keras", "keras")
ON_TENSORFLOW = (
    *("tensorflow_addons", "tensorflow_datasets", "tensorflow_hub", "tensorflow_io"),
    *("tensorflow_probability", "tensorflow_text", "keras_cv", "keras_hub", "keras_nlp"),
)
OTHERS = (
    *("absl", "cv2", "h5py", "imageio", "IPython", "jiwer", "joblib", "librosa", "matplotlib"),
    *("nltk", "pandas", "PIL", "requests", "scipy", "seaborn", "sentencepiece", "six", "skimage"),
    *("sklearn", "soundfile", "tqdm", "yaml"),
)
