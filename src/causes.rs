//! The messages of tonic, kube and object_store say little. The cause is at the end of their chain.

use std::error::Error;

pub fn deepest<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, deepest)
}
