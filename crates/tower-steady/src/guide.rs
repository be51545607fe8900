//! Pages of the manual, whose rest is in the repository's `docs` folder.

// A link's first definition wins, so these replace the pages' links to other files.
macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!("../guide/links.md")]
        #[doc = include_str!($path)]
        pub mod $name {}
    )*};
}

pages! {
    tutorial "../guide/tutorial.md"
    concepts "../guide/concepts.md"
    caveats "../guide/caveats.md"
}
