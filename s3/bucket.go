package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
)

const (
	pathStyleSetting = "TIERSTORE_S3_PATH_STYLE"
	anonymousSetting = "TIERSTORE_S3_ANONYMOUS"
	// payerSetting is named after the CLI's --request-payer, and means what it does to GDAL. The SDK has none.
	payerSetting = "AWS_REQUEST_PAYER"
)

var (
	bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,254}$`)
	// plainWord is what a region or an error code from a server must look like.
	plainWord = regexp.MustCompile(`^[A-Za-z0-9.-]{1,64}$`)
)

func init() { origin.Register("s3", open) }

// bucket is the origin of one s3:// URL.
type bucket struct {
	name      string
	key       string // a prefix or an object's key, as the URL has it
	endpoint  string // empty for AWS's own
	anonymous bool
	payer     types.RequestPayer // empty unless the user agrees to pay
	client    *sdk.Client

	region     atomic.Pointer[string] // corrected by the server
	byETagOnly atomic.Bool            // set once reading by version id has been denied
	described  sync.Map               // origin.Object as listed, to the same with its details; see describeAll
}

func open(ctx context.Context, address string) (origin.Origin, error) {
	name, key, _ := strings.Cut(strings.TrimPrefix(address, "s3://"), "/")
	// The URL is left out, since what is wrong with it may be a secret.
	if !bucketName.MatchString(name) || strings.Contains(key, "X-Amz-") && strings.Contains(key, "?") {
		return nil, fmt.Errorf("%w: write s3://bucket/prefix, with credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server's address in AWS_ENDPOINT_URL", origin.ErrURL)
	}
	pathStyle, pathErr := setting(pathStyleSetting)
	anonymous, anonymousErr := setting(anonymousSetting)
	if err := cmp.Or(pathErr, anonymousErr); err != nil {
		return nil, err
	}
	cfg, err := loadConfig(ctx, anonymous)
	if err != nil {
		return nil, fmt.Errorf("%w: the AWS settings cannot be used: %w; check the AWS_ variables and ~/.aws/config", origin.ErrURL, err)
	}

	b := &bucket{name: name, key: key, anonymous: anonymous, payer: payer()}
	b.region.Store(&cfg.Region)
	b.client = sdk.NewFromConfig(cfg, func(o *sdk.Options) {
		// The store retries, so that it can count and resume.
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0
		// An object's checksum says nothing about a range of it.
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.APIOptions = append(o.APIOptions, unsignAcceptEncoding)
		b.endpoint = strings.TrimRight(aws.ToString(o.BaseEndpoint), "/")
		o.UsePathStyle = pathStyle || isLocalOrIP(b.endpoint)
	})
	if b.endpoint != "" && !isEndpoint(b.endpoint) {
		return nil, fmt.Errorf("%w: the S3 endpoint must read like https://host:port, with no user or query; correct AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or the profile's endpoint_url", origin.ErrURL)
	}
	return b, nil
}

func setting(name string) (bool, error) {
	on, err := strconv.ParseBool(cmp.Or(os.Getenv(name), "false"))
	if err != nil {
		return false, fmt.Errorf("%w: %s must be true or false", origin.ErrURL, name)
	}
	return on, nil
}

// payer also takes true, which is what some other readers of the setting want.
func payer() types.RequestPayer {
	if value := strings.ToLower(os.Getenv(payerSetting)); value == "requester" || value == "true" {
		return types.RequestPayerRequester
	}
	return ""
}

func loadConfig(ctx context.Context, anonymous bool) (aws.Config, error) {
	options := []func(*config.LoadOptions) error{
		config.WithDefaultRegion("us-east-1"),
		config.WithLogger(logging.Nop{}),
		// The SDK's own kind of client is the only one that takes AWS_CA_BUNDLE.
		config.WithHTTPClient(awshttp.NewBuildableClient().WithTransportOptions(tune)),
	}
	if anonymous {
		options = append(options, config.WithCredentialsProvider(aws.AnonymousCredentials{}))
	}
	cfg, err := config.LoadDefaultConfig(ctx, options...)
	if err == nil && !anonymous {
		cfg.Credentials = &credentials{chain: cfg.Credentials}
	}
	return cfg, err
}

func tune(t *http.Transport) {
	if model, ok := origin.Client().Transport.(*http.Transport); ok {
		t.Protocols, t.DisableCompression = model.Protocols, model.DisableCompression
		t.MaxIdleConnsPerHost, t.IdleConnTimeout = model.MaxIdleConnsPerHost, model.IdleConnTimeout
	}
}

// unsignAcceptEncoding has the SDK set that header after it signs. Google Cloud
// Storage and some proxies rewrite it, which breaks a signature that covers it.
func unsignAcceptEncoding(stack *middleware.Stack) error {
	setHeader, err := stack.Finalize.Remove("DisableAcceptEncodingGzip")
	if err != nil {
		return nil //nolint:nilerr // an SDK without this step has nothing to move
	}
	return stack.Finalize.Add(setHeader, middleware.After)
}

func isEndpoint(address string) bool {
	u, err := url.Parse(address)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != "" && u.User == nil && u.RawQuery == ""
}

// isLocalOrIP reports whether a bucket's name cannot go before the endpoint's host.
func isLocalOrIP(endpoint string) bool {
	u, err := url.Parse(endpoint)
	return err == nil && (strings.EqualFold(u.Hostname(), "localhost") || net.ParseIP(u.Hostname()) != nil)
}

func (b *bucket) Identity() string {
	return strings.TrimSuffix("s3://"+b.name+"/"+b.key, "/") + " at " + cmp.Or(b.endpoint, "AWS")
}

// url names a key in messages.
func (b *bucket) url(key string) string { return "s3://" + b.name + "/" + text.Safe(key) }

type operation[In, Out any] func(context.Context, In, ...func(*sdk.Options)) (Out, error)

// call makes one request, and a second if the answer places the bucket in another region.
func call[In, Out any](ctx context.Context, b *bucket, op operation[In, Out], in In) (Out, error) {
	region := *b.region.Load()
	inRegion := func(o *sdk.Options) { o.Region = region }
	out, err := op(ctx, in, inRegion)
	if failure, ok := errors.AsType[*awshttp.ResponseError](err); ok && failure.Response != nil {
		if actual := failure.Response.Header.Get("X-Amz-Bucket-Region"); actual != region && plainWord.MatchString(actual) {
			region = actual
			b.region.Store(&actual)
			return op(ctx, in, inRegion)
		}
	}
	return out, err
}
