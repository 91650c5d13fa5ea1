//! An image's file, with what its header says.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader};

use crate::limits::{MAX_BYTES, MAX_IMAGES, MAX_PIXELS, MAX_SIDE, MAX_TOTAL_PIXELS};
use crate::{data_url, format, jpeg};

/// What a decoder may take for rows, tables, colour profiles and comments.
const DECODER_BYTES: usize = 16 << 20;

/// A PNG, JPEG, WebP or GIF file within the limits. Its pixels have not been decoded, and may
/// still prove damaged. Clones share the bytes.
#[derive(Clone)]
pub struct Image {
    bytes: Arc<Vec<u8>>,
    digest: u128,
    /// Where it was read, for an error that comes only with decoding.
    path: Option<Arc<Path>>,
    format: ImageFormat,
    pub(crate) orientation: Orientation,
    width: usize,
    height: usize,
    /// What the decoder takes beside its output.
    scratch_bytes: usize,
    output_bytes: usize,
}

impl Image {
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            bytes.len() <= MAX_BYTES,
            "the image is over the limit of {} MB; shrink it, or save it as a JPEG",
            MAX_BYTES / 1_000_000
        );
        let format = format::recognise(&bytes)?;
        let mut decoder = decoder(&bytes, format, DECODER_BYTES)?;
        let (width, height) = decoder.dimensions();
        let (width, height) = (width as usize, height as usize);
        if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
            return Err(too_large(&format!("has {width} x {height} pixels")));
        }
        ensure!(width * height > 0, "the image has no pixels; save it again");
        let (orientation, output_bytes) =
            (orientation(&mut decoder), decoder.total_bytes() as usize);
        drop(decoder);
        let scratch_bytes = DECODER_BYTES + scratch_bytes(&bytes, format, width * height)?;
        let (width, height) =
            if swaps_sides(orientation) { (height, width) } else { (width, height) };
        let (digest, bytes) = (digest(&[&bytes]), Arc::new(bytes));
        Ok(Self {
            bytes,
            digest,
            path: None,
            format,
            orientation,
            width,
            height,
            scratch_bytes,
            output_bytes,
        })
    }

    /// Reads a file or a pipe. An error names it.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Self::new(bytes).map(|image| Self { path: Some(path.into()), ..image })
        };
        read().with_context(|| unusable(path))
    }

    /// Says which image an error is about: by its file, or else by its place among `count`.
    pub(crate) fn blame(&self, index: usize, count: usize) -> String {
        self.path.as_deref().map_or_else(|| format!("image {} of {count}", index + 1), unusable)
    }

    /// Takes a `data:` URL or bare base64. Any other URL and any path is refused.
    pub fn from_base64(text: &str) -> Result<Self> {
        Self::new(data_url::read(text)?)
    }

    pub fn to_data_url(&self) -> String {
        data_url::write(self.media_type(), &self.bytes)
    }

    /// The width once the image is upright.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn height(&self) -> usize {
        self.height
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn media_type(&self) -> &'static str {
        self.format.to_mime_type()
    }

    /// The usual extension of such a file.
    pub fn extension(&self) -> &'static str {
        self.format.extensions_str()[0]
    }

    /// Gives the file a name that only those with the same `salt` share. A known file is not decoded
    /// again, and the time saved would show others that somebody had sent it.
    pub fn salt(&mut self, salt: &str) {
        self.digest = digest(&[&self.digest.to_le_bytes(), salt.as_bytes()]);
    }

    /// A name for the file's bytes.
    pub fn digest(&self) -> u128 {
        self.digest
    }

    /// The most memory that [`Self::decode`] takes.
    pub(crate) fn decoding_bytes(&self) -> usize {
        self.output_bytes + self.scratch_bytes
    }

    /// The samples as they are stored, and their kind. Of an animation, they are the first frame's.
    pub(crate) fn decode(&self) -> Result<(Vec<u8>, image::ColorType)> {
        let decoder = decoder(&self.bytes, self.format, self.scratch_bytes)?;
        let (mut samples, color) = (vec![0; self.output_bytes], decoder.color_type());
        decoder.read_image(&mut samples).map_err(damaged)?;
        Ok((samples, color))
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use the image {}", path.display())
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} x {}", self.media_type(), self.width, self.height)
    }
}

/// Checks the limits on all the images of one request.
pub fn check_together(images: &[Image]) -> Result<()> {
    ensure!(
        images.len() <= MAX_IMAGES,
        "there are {} images, and the limit is {MAX_IMAGES} for a request; leave out older ones",
        images.len()
    );
    let pixels: usize = images.iter().map(|image| image.width * image.height).sum();
    ensure!(
        pixels <= MAX_TOTAL_PIXELS,
        "the images have {} megapixels in all, and the limit is {} for a request; shrink them, or \
         leave out older ones",
        pixels.div_ceil(1_000_000),
        MAX_TOTAL_PIXELS / 1_000_000
    );
    Ok(())
}

/// Half of a SHA-256. Caches are keyed on it, so no client may be able to make two images collide.
pub(crate) fn digest(pieces: &[&[u8]]) -> u128 {
    let mut context = ring::digest::Context::new(&ring::digest::SHA256);
    pieces.iter().for_each(|piece| context.update(piece));
    context.finish().as_ref()[..16].iter().fold(0, |hash, &byte| hash << 8 | u128::from(byte))
}

pub(crate) fn swaps_sides(orientation: Orientation) -> bool {
    orientation.to_exif() >= 5
}

fn decoder(bytes: &[u8], format: ImageFormat, most_bytes: usize) -> Result<impl ImageDecoder> {
    let mut limits = image::Limits::no_limits();
    limits.max_alloc = Some(most_bytes as u64);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    reader.into_decoder().map_err(damaged)
}

/// Damaged metadata leaves the image as it is stored, as in a viewer.
fn orientation(decoder: &mut impl ImageDecoder) -> Orientation {
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    // Some programs keep JPEG's prefix in a PNG or a WebP.
    let exif = exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif);
    Orientation::from_exif_chunk(exif).unwrap_or(Orientation::NoTransforms)
}

/// The buffers of a format's decoder that grow with the image.
fn scratch_bytes(bytes: &[u8], format: ImageFormat, pixels: usize) -> Result<usize> {
    Ok(match format {
        ImageFormat::Jpeg => {
            let scans = jpeg::scans(bytes).filter(|scans| scans.is_whole);
            let scans = scans.context("the image is a JPEG that was cut short; copy it again")?;
            bytes.len() + pixels * scans.bytes_per_pixel
        }
        ImageFormat::WebP => {
            let is_animated = bytes.get(30..34) == Some(b"ANIM");
            bytes.len() + pixels * if is_animated { 15 } else { 7 }
        }
        // A frame that does not fill the screen is decoded apart from it.
        ImageFormat::Gif => pixels * 4,
        _ => 0,
    })
}

fn damaged(error: ImageError) -> anyhow::Error {
    match error {
        ImageError::Limits(_) => too_large("claims more memory than an image may take"),
        error => anyhow!("the image cannot be decoded ({error}); save it again"),
    }
}

fn too_large(claim: &str) -> anyhow::Error {
    let megapixels = MAX_PIXELS / 1_000_000;
    anyhow!(
        "the image {claim}, and the limit is {megapixels} megapixels with no side over {MAX_SIDE}; \
         shrink it"
    )
}
