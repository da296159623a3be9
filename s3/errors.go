package s3

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"

	"github.com/tierstore/tierstore/internal/origin"
)

// errForbidden is a denial by policy, so another kind of request may be allowed.
var errForbidden = fmt.Errorf("%w", origin.ErrDenied)

// explain turns the SDK's error into a cause and a remedy. Of a server's answer it
// repeats only the status and the code: the text can quote keys, tokens and signatures.
func (b *bucket) explain(ctx context.Context, err error, permission, key string) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if failure, ok := errors.AsType[credentialsError](err); ok {
		return failure.error
	}
	server := cmp.Or(b.endpoint, "S3 in "+*b.region.Load())
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return unreachable(server, b.name, failure.Err)
	}
	failure, ok := errors.AsType[*awshttp.ResponseError](err)
	if !ok || failure.Response == nil {
		return fmt.Errorf("%w: no request for %s can be made: %w; check AWS_REGION and AWS_ENDPOINT_URL", origin.ErrURL, b.url(key), err)
	}

	status, code := failure.HTTPStatusCode(), errorCode(err)
	answer := fmt.Sprintf("%s answered %d %s for %s", server, status, cmp.Or(code, http.StatusText(status)), b.url(key))
	switch code {
	case "InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidSecurity":
		return fmt.Errorf("%w: the AWS credentials are wrong (%s); check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or the profile, and that they are for this server", origin.ErrDenied, answer)
	case "ExpiredToken", "TokenRefreshRequired":
		return fmt.Errorf("%w: the AWS credentials have expired (%s); renew them, or use a role or a profile, which the SDK renews", origin.ErrDenied, answer)
	case "RequestTimeTooSkewed":
		return fmt.Errorf("%w: this machine's clock is too far from the server's (%s); set it", origin.ErrDenied, answer)
	case "NoSuchBucket":
		return fmt.Errorf("%w: there is no bucket %s at %s; check its name, and AWS_ENDPOINT_URL", origin.ErrAbsent, b.name, server)
	case "InvalidObjectState":
		return fmt.Errorf("the object is archived (%s); restore it first", answer)
	case "PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException":
		return fmt.Errorf("the bucket is in another region (%s); set AWS_REGION to it", answer)
	case "RequestTimeout", "SlowDown":
		status = http.StatusServiceUnavailable
	}
	switch {
	case status == http.StatusNotFound:
		return fmt.Errorf("%w: %s; check the path, and AWS_ENDPOINT_URL", origin.ErrAbsent, answer)
	case status == http.StatusPreconditionFailed, status == http.StatusRequestedRangeNotSatisfiable:
		return b.changed(key)
	case (status == http.StatusForbidden || status == http.StatusUnauthorized) && b.anonymous:
		return fmt.Errorf("%w: the bucket is not public (%s); unset %s and give credentials", errForbidden, answer, anonymousSetting)
	case status == http.StatusForbidden, status == http.StatusUnauthorized:
		return fmt.Errorf("%w: these credentials lack a permission (%s); grant them %s, and kms:Decrypt if KMS encrypts the objects%s", errForbidden, answer, permission, b.payerHint())
	case status < http.StatusMultipleChoices:
		return origin.Transient{Err: fmt.Errorf("%s, but the answer was cut short or is not S3's; check AWS_ENDPOINT_URL", answer)}
	case status == http.StatusTooManyRequests, status == http.StatusRequestTimeout, status >= 500 && status != http.StatusNotImplemented:
		return origin.Transient{Err: errors.New(answer), After: origin.RetryAfter(failure.Response.Header)}
	}
	return fmt.Errorf("%s; check AWS_ENDPOINT_URL, AWS_REGION and %s", answer, pathStyleSetting)
}

// payerHint is a guess, since a requester-pays bucket refuses as any other does.
func (b *bucket) payerHint() string {
	if b.payer != "" {
		return ""
	}
	return "; if the bucket is requester-pays, accept the charges with " + payerSetting + "=requester"
}

func errorCode(err error) string {
	if api, ok := errors.AsType[smithy.APIError](err); ok && plainWord.MatchString(api.ErrorCode()) {
		return api.ErrorCode()
	}
	return ""
}

func unreachable(server, bucket string, cause error) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](cause); ok {
		return fmt.Errorf("%w: %s: %w; name its authority's certificate in AWS_CA_BUNDLE, or set %s=true if it does not cover %s as a host", origin.ErrUnreachable, server, cause, pathStyleSetting, bucket)
	}
	if dns, ok := errors.AsType[*net.DNSError](cause); ok && dns.IsNotFound {
		return fmt.Errorf("%w: %s: %w; check AWS_ENDPOINT_URL, and set %s=true if buckets have no host names there", origin.ErrUnreachable, server, cause, pathStyleSetting)
	}
	return origin.Transient{Err: fmt.Errorf("%s: %w", server, cause)}
}
