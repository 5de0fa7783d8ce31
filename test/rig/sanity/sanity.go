// Package sanity runs csi-sanity from a test.
package sanity

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// Options say what csi-sanity is to do.
type Options struct {
	Params           rig.Params
	Block            bool
	Filesystem       string // for mount capabilities that name none
	Bytes            int64  // 64 MiB if not set
	ControllerSocket string // if not the driver's own
	Focus, Skip      string // patterns over the specs' names
}

type job struct {
	Options
	Socket, Dir string
}

const jobEnv = "RIG_SANITY"

// Main is rig.Main for a package that calls Run. Ginkgo runs a suite once in a process, so Run starts
// the test binary again as a child. In that child, Main runs csi-sanity instead of the tests.
func Main(m *testing.M) {
	encoded := os.Getenv(jobEnv)
	if encoded == "" {
		rig.Main(m)
		return
	}
	var j job
	if json.Unmarshal([]byte(encoded), &j) != nil || !j.run() {
		os.Exit(1)
	}
}

type silent struct{}

func (silent) Fail() {}

func (j job) run() bool {
	config := sanity.NewTestConfig()
	config.Address, config.TestVolumeParameters = "unix://"+j.Socket, j.Params
	config.TargetPath, config.StagingPath = filepath.Join(j.Dir, "sanity-target"), filepath.Join(j.Dir, "sanity-staging")
	config.TestVolumeSize = cmp.Or(j.Bytes, 64*rig.MiB)
	config.TestVolumeExpandSize = 2 * config.TestVolumeSize
	config.IdempotentCount = 3
	// A schedule would take snapshots that csi-sanity does not expect in its lists.
	config.TestVolumeMutableParameters = rig.Params{"hostpath.csi.local/snapshot-schedule": "none"}
	if j.Block {
		config.TestVolumeAccessType = "block"
	}
	if j.ControllerSocket != "" {
		config.ControllerAddress = "unix://" + j.ControllerSocket
	}
	config.DialOptions = append(config.DialOptions, grpc.WithUnaryInterceptor(j.nameFilesystem))
	config.ControllerDialOptions = append(config.ControllerDialOptions, grpc.WithUnaryInterceptor(j.nameFilesystem))

	suite, reporter := ginkgo.GinkgoConfiguration()
	reporter.NoColor, reporter.Succinct = true, false
	if j.Focus != "" {
		suite.FocusStrings = []string{j.Focus}
	}
	if j.Skip != "" {
		suite.SkipStrings = []string{j.Skip}
	}
	defer sanity.GinkgoTest(&config).Finalize()
	gomega.RegisterFailHandler(ginkgo.Fail)
	return ginkgo.RunSpecs(silent{}, "csi-sanity", suite, reporter)
}

// nameFilesystem adds the filesystem type to each CreateVolume request, since csi-sanity has no setting for it.
func (j job) nameFilesystem(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if create, ok := req.(*csi.CreateVolumeRequest); ok {
		for _, capability := range create.GetVolumeCapabilities() {
			if mount := capability.GetMount(); mount != nil {
				mount.FsType = cmp.Or(mount.GetFsType(), j.Filesystem)
			}
		}
	}
	return next(ctx, method, req, reply, conn, opts...)
}

var passedPattern = regexp.MustCompile(`(\d+) Passed \| 0 Failed`)

// Run runs csi-sanity against a driver, fails the test if any spec fails, and returns how many passed.
func Run(t *testing.T, d *rig.Driver, options Options) int {
	t.Helper()
	encoded, err := json.Marshal(job{options, d.Socket, d.Dir})
	rig.Check(t, err)
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), jobEnv+"="+string(encoded))
	out, err := cmd.CombinedOutput()
	summary := passedPattern.FindSubmatch(out)
	if err != nil || summary == nil {
		var kept []string
		for _, part := range strings.Split(string(out), "------------------------------") {
			if strings.Contains(part, "FAIL") || strings.Contains(part, "PANIC") || strings.Contains(part, "panic") {
				kept = append(kept, part)
			}
		}
		t.Fatalf("csi-sanity: %v\n%s", err, cmp.Or(strings.Join(kept, ""), string(out)))
	}
	passed, _ := strconv.Atoi(string(summary[1]))
	t.Logf("csi-sanity: %d specs passed", passed)
	return passed
}
