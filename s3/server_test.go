package s3

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awscredentials "github.com/aws/aws-sdk-go-v2/credentials"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
)

const (
	adminKey    = "ADMINKEYID"
	outsiderKey = "OUTSIDERKEYID"
	secretKey   = "hush-hush-secret"

	identities = `{"identities": [
	{"name": "admin", "credentials": [{"accessKey": "` + adminKey + `", "secretKey": "` + secretKey + `"}], "actions": ["Admin", "Read", "Write", "List"]},
	{"name": "outsider", "credentials": [{"accessKey": "` + outsiderKey + `", "secretKey": "` + secretKey + `"}], "actions": ["Read:unlisted"]},
	{"name": "anonymous", "actions": ["Read:public", "List:public"]}]}`
)

// server is SeaweedFS on loopback. The first test that needs it starts it.
type server struct {
	url   string
	admin *sdk.Client
}

var (
	shared     = sync.OnceValues(start)
	stopShared = func() {}
)

func TestMain(m *testing.M) {
	m.Run()
	stopShared()
}

// configure replaces every AWS setting, so that nothing but endpoint is reached.
func configure(t *testing.T, endpoint string) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") || strings.HasPrefix(name, "TIERSTORE_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", os.DevNull)
	t.Setenv("AWS_ACCESS_KEY_ID", adminKey)
	t.Setenv("AWS_SECRET_ACCESS_KEY", secretKey)
	t.Setenv("AWS_ENDPOINT_URL", endpoint)
	t.Setenv("TIERSTORE_CACHE_DIR", t.TempDir())
}

func seaweed(t *testing.T) *server {
	t.Helper()
	s, err := shared()
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip("needs SeaweedFS: run `make seaweedfs`, or put weed on PATH")
	}
	must(t, err)
	configure(t, s.url)
	return s
}

func start() (*server, error) {
	program, _ := filepath.Abs("../build/tools/seaweedfs/bin/weed")
	if _, err := os.Stat(program); err != nil {
		program = "weed"
	}
	ports, err := freePorts(8)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "weed")
	if err != nil {
		return nil, err
	}
	stopShared = func() { os.RemoveAll(dir) }
	if err := os.WriteFile(filepath.Join(dir, "s3.json"), []byte(identities), 0o600); err != nil {
		return nil, err
	}
	cmd := exec.Command(program, "server", "-s3", "-s3.config=s3.json", "-dir=.",
		"-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0",
		"-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock",
		"-volume.max=200", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0")
	for i, part := range []string{"s3", "master", "volume", "filer"} {
		cmd.Args = append(cmd.Args, "-"+part+".port="+ports[2*i], "-"+part+".port.grpc="+ports[2*i+1])
	}
	var log bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, []string{"HOME=" + dir}, &log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	stopShared = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		os.RemoveAll(dir)
	})

	s := &server{url: "http://127.0.0.1:" + ports[0]}
	s.admin = sdk.New(sdk.Options{
		Region: "us-east-1", BaseEndpoint: &s.url, UsePathStyle: true, Retryer: aws.NopRetryer{},
		Credentials: awscredentials.NewStaticCredentialsProvider(adminKey, secretKey, ""),
	})
	if err := s.await(); err != nil {
		stopShared()
		return nil, fmt.Errorf("SeaweedFS did not start: %w\n%s", err, &log)
	}
	return s, nil
}

// await returns once the server has taken a write. Having made its first volume,
// it holds all further writes until it is 15 seconds old; no flag shortens that.
func (s *server) await() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for {
		_, _ = s.admin.CreateBucket(ctx, &sdk.CreateBucketInput{Bucket: aws.String("models")})
		_, err := s.admin.PutObject(ctx, &sdk.PutObjectInput{Bucket: aws.String("models"), Key: aws.String("ready"), Body: strings.NewReader("yes")})
		if err == nil || ctx.Err() != nil {
			return err
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func freePorts(n int) (ports []string, err error) {
	for range n {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer l.Close()
		ports = append(ports, strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
	}
	return ports, nil
}

func (s *server) makeBucket(t *testing.T, name string, versioned bool) {
	t.Helper()
	_, err := s.admin.CreateBucket(t.Context(), &sdk.CreateBucketInput{Bucket: &name})
	if !strings.HasPrefix(errorCode(err), "BucketAlready") {
		must(t, err)
	}
	if versioned {
		_, err = s.admin.PutBucketVersioning(t.Context(), &sdk.PutBucketVersioningInput{
			Bucket: &name, VersioningConfiguration: &types.VersioningConfiguration{Status: types.BucketVersioningStatusEnabled},
		})
		must(t, err)
	}
}

// put writes to "bucket/key".
func (s *server) put(t *testing.T, path string, data []byte) {
	t.Helper()
	bucket, key, _ := strings.Cut(path, "/")
	_, err := s.admin.PutObject(t.Context(), &sdk.PutObjectInput{Bucket: &bucket, Key: &key, Body: bytes.NewReader(data)})
	must(t, err)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
