//go:build e2e

package k8s

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// patience bounds every wait. The kubelet backs off for up to two minutes.
const patience = 5 * time.Minute

// eventually polls until a check returns nil, and otherwise fails the test with its last error.
var eventually = sandbox.Poller{Limit: patience, Interval: time.Second}.Eventually

// try runs a program, and returns its standard output without surrounding space.
func try(stdin io.Reader, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience+time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = stdin, &stderr, time.Second
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := try(nil, args...)
	rig.Check(t, err)
	return out
}

func kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return run(t, append([]string{"kubectl"}, args...)...)
}

// start starts a daemon whose output goes to the named log.
func (c *cluster) start(t *testing.T, name string, cmd *exec.Cmd) {
	t.Helper()
	log, err := os.OpenFile(filepath.Join(c.logs, name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	rig.Check(t, err)
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	rig.Check(t, cmd.Start())
}

// daemon runs a program for as long as the cluster lives.
func (c *cluster) daemon(t *testing.T, program string, args ...string) {
	t.Helper()
	cmd := exec.Command(program, args...)
	c.start(t, filepath.Base(program), cmd)
	c.cleanup(func() { kill(cmd) })
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}
