package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/tierstore/tierstore/internal/origin"
)

const maxRedirects = 10

// Get goes straight to the file's signed address while that works, since the
// hub's rate limit counts only the requests that reach the hub itself.
func (r *repo) Get(ctx context.Context, o origin.Object, off, n int64) (io.ReadCloser, error) {
	if known, ok := r.signed.Load(o); ok {
		return r.getAt(ctx, known.(*url.URL), o, off, n)
	}
	address := r.address(r.id + "/resolve/" + o.Version + "/" + strings.ReplaceAll(url.PathEscape(o.Name), "%2F", "/"))
	resp, err := r.follow(ctx, address, func(hop *url.URL) string {
		if isResolveRoute(hop, o) { // asked for a range, it may sign an address for that range alone
			return ""
		}
		return byteRange(off, n)
	})
	if err != nil {
		return nil, err
	}
	last := resp.Request.URL
	servesItself := isResolveRoute(last, o) && resp.StatusCode == http.StatusOK // as a mirror may
	if servesItself && (n < o.Size || resp.ContentLength != o.Size) {
		discard(resp)
		r.signed.Store(o, last)
		return r.getAt(ctx, last, o, off, n)
	}
	if err := r.checkRange(resp, o, off, n); err != nil {
		discard(resp)
		return nil, err
	}
	if !r.isEndpoint(last) {
		r.signed.Store(o, last)
	}
	return resp.Body, nil
}

func byteRange(off, n int64) string { return fmt.Sprintf("bytes=%d-%d", off, off+n-1) }

func isResolveRoute(u *url.URL, o origin.Object) bool {
	return strings.HasSuffix(u.Path, "/resolve/"+o.Version+"/"+o.Name)
}

// getAt asks an address that is known to serve o, and forgets it if it no longer does.
func (r *repo) getAt(ctx context.Context, address *url.URL, o origin.Object, off, n int64) (io.ReadCloser, error) {
	resp, err := r.follow(ctx, address, func(*url.URL) string { return byteRange(off, n) })
	if err == nil {
		if err = r.checkRange(resp, o, off, n); err == nil {
			if resp.Request.URL != address {
				r.signed.CompareAndDelete(o, address)
			}
			return resp.Body, nil
		}
		discard(resp)
	}
	if resp == nil || !isBusy(resp.StatusCode) { // it has probably expired
		r.signed.CompareAndDelete(o, address)
	}
	return nil, err
}

// checkRange accepts only an answer whose body starts with the bytes that were asked for.
func (r *repo) checkRange(resp *http.Response, o origin.Object, off, n int64) error {
	changed := fmt.Errorf("%w: the file is not that of commit %.12s; load the model again", origin.ErrChanged, o.Version)
	host := resp.Request.URL.Host
	if commit := resp.Header.Get("X-Repo-Commit"); commit != "" && commit != o.Version {
		return changed
	}
	switch resp.StatusCode {
	case http.StatusPartialContent:
		var first, last, size int64
		_, err := fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &size)
		if err == nil && size != o.Size {
			return changed
		}
		if err != nil || first != off || last >= off+n || resp.Header.Get("Content-Encoding") != "" {
			return origin.Transient{Err: fmt.Errorf("%s answered with other bytes than those asked for", host)}
		}
		return nil
	case http.StatusOK:
		if off == 0 && resp.ContentLength == o.Size {
			return nil
		}
		return origin.Transient{Err: fmt.Errorf("%s, or a proxy on the way, ignores requests for a range", host)}
	case http.StatusRequestedRangeNotSatisfiable:
		return changed
	case http.StatusNotFound:
		if r.isEndpoint(resp.Request.URL) {
			return fmt.Errorf("%w: the hub no longer has the file at commit %.12s; load the model again", origin.ErrChanged, o.Version)
		}
	}
	return r.refusal(resp)
}

func (r *repo) isEndpoint(u *url.URL) bool {
	return u.Scheme == r.endpoint.Scheme && strings.EqualFold(u.Host, r.endpoint.Host)
}

// follow follows redirects by itself, because [http.Client] would pass the
// token to subdomains and other ports, and quote signed addresses in its errors.
func (r *repo) follow(ctx context.Context, address *url.URL, rangeAt func(hop *url.URL) string) (*http.Response, error) {
	if r.offline {
		return nil, fmt.Errorf("%w: HF_HUB_OFFLINE is set; unset it, or run `tierctl pull` beforehand", origin.ErrUnreachable)
	}
	for range maxRedirects {
		req := &http.Request{Method: http.MethodGet, URL: address, Header: http.Header{"User-Agent": {"tierstore"}}}
		if wanted := rangeAt(address); wanted != "" {
			req.Header.Set("Range", wanted)
		}
		token := *r.token.Load()
		if token != "" && r.isEndpoint(address) {
			req.Header.Set("Authorization", "Bearer "+token)
		}
		resp, err := origin.Client().Transport.RoundTrip(req.WithContext(ctx))
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
			return nil, fmt.Errorf("%w: %s: %w; if a proxy signs it, name its authority in SSL_CERT_FILE", origin.ErrUnreachable, address.Host, err)
		} else if err != nil {
			return nil, origin.Transient{Err: fmt.Errorf("%s: %s", address.Host, err.Error())}
		}
		if resp.StatusCode == http.StatusUnauthorized && r.isEndpoint(address) && r.renewToken(token) {
			discard(resp)
			continue
		}
		location := resp.Header.Get("Location")
		if resp.StatusCode/100 != 3 || location == "" {
			return resp, nil
		}
		discard(resp)
		if address, err = address.Parse(location); err != nil {
			break
		}
	}
	return nil, fmt.Errorf("the redirects of %s lead nowhere; check HF_ENDPOINT and any proxy", r.endpoint.Host)
}

// renewToken reports whether there is now another token than the one that was rejected.
func (r *repo) renewToken(rejected string) bool {
	token, err := r.readToken()
	if err != nil || token == "" || token == rejected {
		return false
	}
	r.token.Store(&token)
	return true
}

// discard reads a short body to its end, so that the connection is used again.
func discard(resp *http.Response) {
	_, _ = io.CopyN(io.Discard, resp.Body, 8<<10)
	resp.Body.Close()
}
