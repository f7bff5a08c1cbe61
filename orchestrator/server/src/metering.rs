//! Counts a request against its tenant from its first byte to the last of its answer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hotcell_api::{Code, Error};
use hotcell_tenant::{Caller, OpenRequest, Tenant, Unsent};
use hyper::body::{Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::ApiError;
use crate::slots::{Activity, Slot};

/// After a piece of this size, a stream is likely to have another ready.
const LARGE_PIECE_BYTES: usize = 16 << 10;

type Place = Option<Arc<OwnedSemaphorePermit>>;

/// Runs a request within its tenant's limits, and ends it if its key is revoked.
pub async fn answer(caller: &Caller, request: Request, next: Next) -> Result<Response, ApiError> {
    let tenant = caller.tenant.clone();
    let place = caller.key.as_ref().map(|_| tenant.admit_request()).transpose()?.map(Arc::new);
    request.extensions().get::<Arc<Slot>>().inspect(|slot| slot.set(Activity::Authenticated));
    let only_reads = request.method() == Method::GET;
    let work = OpenRequest::new(tenant.clone(), place.clone()).scope(next.run(request));
    let response = caller.revoked.run_until_cancelled(work).await.ok_or_else(revoked)?;
    // A body of known size is counted now, while it can still be refused with a status. Others are
    // counted as they stream.
    let whole = response.body().size_hint().exact().filter(|_| only_reads);
    let counted = whole.map(|bytes| tenant.count_unsent(bytes as usize, false)).transpose()?;
    let revocation = Box::pin(caller.revoked.clone().cancelled_owned());
    let metered = |body| Metered { body, tenant, place, counted, revocation, turn: None };
    Ok(response.map(|body| Body::new(metered(body))))
}

fn revoked() -> Error {
    Code::Unauthenticated.because("the key has just been revoked")
}

struct Metered {
    body: Body,
    tenant: Arc<Tenant>,
    place: Place,
    /// The reservation for the first frame, if that is the whole body.
    counted: Option<Unsent>,
    revocation: Pin<Box<WaitForCancellationFutureOwned>>,
    /// The tenant's streaming turn, which must be awaited before the next piece.
    turn: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
}

/// Bytes that count against their tenant until the connection has written them.
struct CountedBytes {
    bytes: Bytes,
    _held: (Unsent, Place),
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Metered {
    fn count(&mut self, frame: Frame<Bytes>) -> Result<Frame<Bytes>, Error> {
        let bytes = match frame.into_data() {
            Ok(bytes) => bytes,
            Err(trailers) => return Ok(trailers),
        };
        let unsent = match self.counted.take() {
            Some(counted) => counted,
            None => self.tenant.count_unsent(bytes.len(), true)?,
        };
        if bytes.len() >= LARGE_PIECE_BYTES && !self.body.is_end_stream() {
            self.turn = Some(self.tenant.clone().streaming_turn().boxed());
        }
        let counted = CountedBytes { bytes, _held: (unsent, self.place.clone()) };
        Ok(Frame::data(Bytes::from_owner(counted)))
    }
}

impl HttpBody for Metered {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        // A body of known size is always sent, so that a key that revokes itself gets the response.
        if self.body.size_hint().exact().is_none()
            && self.revocation.as_mut().poll(context).is_ready()
        {
            return Poll::Ready(Some(Err(axum::Error::new(revoked()))));
        }
        let _turn = match &mut self.turn {
            Some(turn) => ready!(turn.poll_unpin(context)),
            None => None,
        };
        self.turn = None;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| self.count(frame?).map_err(axum::Error::new)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
