//! Number and block formats of language models, and the files that hold them.
