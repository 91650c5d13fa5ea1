//! How large and how many images may be.

/// The most bytes in an image's file.
pub const MAX_BYTES: usize = 64_000_000;
/// The most pixels in an image. The largest photos of most phones have 48 to 64 million.
pub const MAX_PIXELS: usize = 80_000_000;
/// The longest side, as in JPEG. The weights of a resize grow with it.
pub(crate) const MAX_SIDE: usize = 65_535;
/// The most images in a request. An agent replays every screenshot of its run.
pub const MAX_IMAGES: usize = 256;
/// The most pixels in all the images of a request.
pub const MAX_TOTAL_PIXELS: usize = 1_000_000_000;
/// An image takes no more tokens than this, unless the user says otherwise. A 1280 × 720 screenshot
/// keeps its size, and a photo costs a CPU a minute where the published limits would cost an hour.
pub const DEFAULT_TOKENS: usize = 1280;
