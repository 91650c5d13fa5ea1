//! The images of one prompt, and where they lie in it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coli_image::Span;
use coli_models::image_tokens;

/// Who may reuse an image's rows. The time that this saves shows that somebody had sent the image.
#[derive(Clone, Copy, Debug, Default)]
pub enum Audience {
    /// Only the prompt's own jobs.
    #[default]
    Private,
    /// Those with the same cache salt. Both are hashes, as in a cached prefix.
    Shared { salt: u128, conversation: u128 },
}

/// Names the rows of an image, for one audience.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    /// This covers the pixels and the tower.
    hash: u128,
    salt: u128,
}

#[derive(Clone)]
pub(crate) struct Shown {
    pub span: Span,
    pub key: Key,
    pub audience: Audience,
    /// All the images of a prompt share this, which therefore lives as long as any of its jobs.
    pub prompt: Arc<()>,
}

impl Shown {
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let grid = self.span.image.grid;
        image_tokens::spell(self.key.hash, grid.columns / 2).take(grid.tokens())
    }
}

/// The default is no image. Clones are cheap.
#[derive(Clone, Default)]
pub struct Images(Arc<[Shown]>);

impl Images {
    /// `tower` is a hash of the weights that will encode them.
    pub(super) fn new(spans: Vec<Span>, tower: u128, audience: Audience) -> Self {
        static PRIVATE_PROMPTS: AtomicU64 = AtomicU64::new(1);
        let salt = match audience {
            Audience::Private => PRIVATE_PROMPTS.fetch_add(1, Ordering::Relaxed).into(),
            Audience::Shared { salt, .. } => salt,
        };
        let prompt = Arc::new(());
        let shown = |span: Span| {
            let key = Key { hash: span.image.hash ^ tower, salt };
            Shown { span, key, audience, prompt: Arc::clone(&prompt) }
        };
        Self(spans.into_iter().map(shown).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Writes each image's own ids over its placeholders.
    pub(super) fn spell_into(&self, tokens: &mut [u32]) {
        for image in &*self.0 {
            let own = tokens[image.span.range()].iter_mut();
            own.zip(image.tokens()).for_each(|(token, id)| *token = id);
        }
    }

    /// Those that have a token at any of these positions.
    pub(crate) fn within(&self, positions: Range<usize>) -> impl Iterator<Item = &Shown> {
        let first = self.0.partition_point(|image| image.span.range().end <= positions.start);
        self.0[first..].iter().take_while(move |image| image.span.start < positions.end)
    }
}
