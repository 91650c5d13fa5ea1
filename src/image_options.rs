//! The flag that gives `run` and `score` their images.

use std::path::PathBuf;

use anyhow::Result;
use coli_image::{Image, check_together};

#[derive(clap::Args)]
pub struct ImageArgs {
    /// A PNG, JPEG, WebP or GIF file to show the model; repeat it for several
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
}

impl ImageArgs {
    /// Reads the files and checks their headers, so that a bad one fails before the model loads.
    pub fn read(&self) -> Result<Vec<Image>> {
        let images: Vec<_> =
            self.images.iter().map(|path| Image::read(path)).collect::<Result<_>>()?;
        check_together(&images).map(|()| images)
    }
}
