//! The size at which a model is shown an image.

use anyhow::{Result, ensure};

/// A token stands for a square block of patches with this many on a side.
pub(crate) const MERGE: usize = 2;
/// Qwen's processor refuses an image that is more than this many times as long as it is wide.
const MAX_ASPECT: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn area(self) -> usize {
        self.height * self.width
    }

    fn map(self, side: impl Fn(f64) -> usize) -> Self {
        Self { height: side(self.height as f64), width: side(self.width as f64) }
    }
}

/// An image's rows and columns of patches. Both are even.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns / (MERGE * MERGE)
    }
}

/// The image is resized to `content`, and lies at the top left of a black `canvas`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub content: Size,
    pub canvas: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    /// Qwen's rule: each side is stretched to a multiple of the step.
    Stretch,
    /// GLM's rule: the proportions stay, and the canvas is rounded up.
    Pad,
}

/// The order of the operations on floats is the reference's, since it decides some roundings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub fit: Fit,
    /// A canvas's sides are multiples of this.
    pub step: usize,
    /// The publisher's bounds on a canvas's area, which its own rule may pass a little.
    pub least: usize,
    pub most: usize,
}

impl Rule {
    /// The layout of an image, on a canvas of no more than `limit` pixels or else of one step.
    pub fn layout(self, image: Size, limit: usize) -> Result<Layout> {
        let most = self.most.min(limit);
        let rule = Self { least: self.least.min(most), most, ..self };
        if self.fit == Fit::Pad {
            return Ok(rule.pad(image));
        }
        let Size { height, width } = image;
        ensure!(
            height.max(width) <= MAX_ASPECT * height.min(width),
            "an image of {width} x {height} pixels is too narrow for this model, which takes one \
             side up to {MAX_ASPECT} times the other; crop it"
        );
        let mut size = rule.stretch(image);
        while size.area() > limit.max(self.step * self.step) {
            *(if size.width > size.height { &mut size.width } else { &mut size.height }) -=
                self.step;
        }
        Ok(Layout { content: size, canvas: size })
    }

    fn stretch(self, image: Size) -> Size {
        let (step, area) = (self.step as f64, image.area() as f64);
        let rounded = image.map(|side| (side / step).round_ties_even() as usize * self.step);
        if rounded.area() > self.most {
            let beta = (area / self.most as f64).sqrt();
            image.map(|side| ((side / beta / step) as usize).max(1) * self.step)
        } else if rounded.area() < self.least {
            let beta = (self.least as f64 / area).sqrt();
            image.map(|side| (side * beta / step).ceil() as usize * self.step)
        } else {
            rounded
        }
    }

    fn pad(self, image: Size) -> Layout {
        let up = |side: f64| (side.ceil() as usize).next_multiple_of(self.step);
        let mut canvas = image.map(up);
        if canvas.area() < self.least {
            let beta = (self.least as f64 / image.area() as f64).sqrt();
            canvas = image.map(|side| up(side * beta));
        }
        if canvas.area() > self.most {
            let at = |height| Size { height, width: (image.width * height / image.height).max(1) };
            let mut canvases = (1..=image.height).rev().map(|height| at(height).map(up));
            let smallest = Size { height: self.step, width: self.step };
            canvas = canvases.find(|canvas| canvas.area() <= self.most).unwrap_or(smallest);
        }
        let scale = (canvas.height as f64 / image.height as f64)
            .min(canvas.width as f64 / image.width as f64);
        let scale = if image.area() >= self.least { scale.min(1.0) } else { scale };
        let scaled = image.map(|side| (side * scale) as usize);
        let content = Size {
            height: scaled.height.clamp(1, canvas.height),
            width: scaled.width.clamp(1, canvas.width),
        };
        Layout { content, canvas }
    }
}
