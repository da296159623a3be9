package hub

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
)

// resetPattern finds the seconds until a used-up quota is renewed, in a RateLimit header.
var resetPattern = regexp.MustCompile(`r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,6})`)

func isBusy(status int) bool {
	return status >= 500 || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout
}

// refusal explains an unwanted status. It quotes nothing that the server wrote, which may echo a secret.
func (r *repo) refusal(resp *http.Response) error {
	status, code, message := resp.StatusCode, resp.Header.Get("X-Error-Code"), resp.Header.Get("X-Error-Message")
	answer := fmt.Sprintf("%s answered %d %s", resp.Request.URL.Host, status, http.StatusText(status))
	login := "set HF_TOKEN or run `hf auth login`"
	hadToken := resp.Request.Header.Get("Authorization") != ""
	if hadToken {
		login = "use a token that may read it"
	}
	switch {
	case isBusy(status):
		return origin.Transient{Err: errors.New(answer), After: cmp.Or(origin.RetryAfter(resp.Header), quotaReset(resp.Header))}
	case status == http.StatusPaymentRequired:
		return fmt.Errorf("%w: %s: a quota is used up or a bill is unpaid; check the plan and billing of your account, and of the model's owner", origin.ErrDenied, answer)
	case !r.isEndpoint(resp.Request.URL):
		return origin.Transient{Err: fmt.Errorf("%s for the address that the hub gave", answer)}
	case code == "GatedRepo":
		return fmt.Errorf("%w: the model is gated; accept its terms at %s, and %s", origin.ErrDenied, r.Identity(), login)
	case code == "RevisionNotFound":
		return fmt.Errorf("revision %q %w; give a branch, tag or commit of the model", r.revision, origin.ErrAbsent)
	case message == "Access to this resource is disabled.":
		return fmt.Errorf("%w: the hub has disabled the model; see %s", origin.ErrDenied, r.Identity())
	case status == http.StatusUnauthorized && code != "RepoNotFound" && hadToken:
		return fmt.Errorf("%w: the hub rejects the token; put a valid one in HF_TOKEN, or run `hf auth login`", origin.ErrDenied)
	case status == http.StatusUnauthorized, status == http.StatusNotFound: // the hub does not tell absent from private
		return fmt.Errorf("model %w at %s; check its name and revision, and if it is private, %s", origin.ErrAbsent, r.endpoint.Host, login)
	case status == http.StatusForbidden:
		return fmt.Errorf("%w: %s; check that it serves this model, and %s", origin.ErrDenied, answer, login)
	}
	return fmt.Errorf("%s; check that HF_ENDPOINT is a hub", answer)
}

func quotaReset(h http.Header) (wait time.Duration) {
	if m := resetPattern.FindStringSubmatch(h.Get("RateLimit")); m != nil {
		wait, _ = time.ParseDuration(m[1] + "s") // the pattern admits only digits
	}
	return wait
}
