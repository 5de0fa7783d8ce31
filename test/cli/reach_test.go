package cli_test

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// bare runs a command that has been told of no driver.
func (n *node) bare(args ...string) (string, error) {
	cmd := exec.Command(n.Binary, args...)
	cmd.Dir, cmd.Env = n.Dir, []string{"HOME=" + n.Dir, "PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// hideDefaultSocket keeps a test away from a driver that the machine itself may run.
func hideDefaultSocket(t *testing.T) {
	sandbox.NeedMounts(t)
	rig.Check(t, syscall.Mount("tmpfs", "/run", "tmpfs", 0, ""))
	t.Cleanup(func() { rig.Check(t, syscall.Unmount("/run", syscall.MNT_DETACH)) })
}

func TestACommandFindsTheDriverOnItsMachine(t *testing.T) {
	hideDefaultSocket(t)
	n := newNode(t)
	n.Launch()
	if out, err := n.bare("volume", "create", "notes"); err != nil || !strings.Contains(out, "@n1") {
		t.Fatalf("straight after the start: %v\n%s", err, out)
	}
	if out, _ := n.bare("doctor"); !strings.Contains(out, "running as node n1") {
		t.Errorf("doctor:\n%s", out)
	}
	other := startNode(t)
	out, err := n.bare("volume", "list")
	if err == nil {
		t.Error("one of two drivers was picked")
	}
	contains(t, out, "--endpoint", n.Socket, other.Socket)
}

func TestACommandFindsADriverInAContainer(t *testing.T) {
	hideDefaultSocket(t)
	n := newNode(t)
	n.Socket = n.path("inside/csi.sock")
	rig.Check(t, os.Mkdir(n.path("inside"), 0o755))
	n.Wrapper = []string{"unshare", "--mount", "--propagation", "slave", "sh", "-c", `mount -t tmpfs inside "$0" && mount --make-rshared / && exec "$@"`, n.path("inside")}
	n.Launch()
	if out, err := n.bare("volume", "create", "notes"); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	if out, err := n.bare("volume", "mount", "notes", "mnt"); err == nil || !strings.Contains(out, "container") {
		t.Errorf("a mount that cannot be seen: %v\n%s", err, out)
	}
	if out, err := n.bare("volume", "delete", "notes"); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

// kubectl stands in for the real one, which "make e2e-k8s" uses. The pods are named after their drivers' directories.
// It can cut a stream short without a word, as a broken connection does.
const kubectl = `#!/bin/sh
case $3 in
get) cat "$PODS" ;;
exec)
	export HOSTPATH_CSI_ENDPOINT=$7/csi.sock
	shift 8
	cd /
	if [ -z "${CUT:-}" ] || [ "$2" != remote-run ]; then exec "$@"; fi
	"$@" | { head -c "$CUT"; cat >/dev/null; } ;;
esac
`

func TestTheOperatorsScriptRunsOnTheRightNodeAndKeepsFilesOnItsOwnSide(t *testing.T) {
	a, b, operator := startCluster(t)
	b.fill("it's $HOME", "hello")
	write(t, operator.path("pods"), "/absent release a-broken-one\n"+a.Dir+" release a\n"+b.Dir+" release renamed\n")
	operator.Plugin("kubectl", kubectl)
	operator.Env = []string{"PODS=" + operator.path("pods"), "script=" + rig.Source("deploy/operator/kubectl-hostpath")}
	out := operator.shell(`
		PATH=$PWD/plugins:$PATH name="it's \$HOME"
		fails() { if "$script" "${@:2}"; then exit 1; else [ $? = "$1" ]; fi; }
		"$script" volume export "$name" 'my notes.tar.gz'
		[ "$(gzip -d <'my notes.tar.gz' | tar -xO file)" = hello ]
		[ "$(stat -c %a 'my notes.tar.gz')" = 600 ]
		fails 4 volume export "$name" 'my notes.tar.gz'
		CUT=50 fails 5 volume export --force "$name" 'my notes.tar.gz'
		CUT=50 fails 5 volume export "$name" >/dev/null
		fails 3 volume export nothing nothing.tar
		[ ! -e nothing.tar ]
		[ -z "$(find . -name '.hostpath-csi-*')" ]

		"$script" volume import --node b from-file 'my notes.tar.gz'
		"$script" volume export from-file | "$script" --namespace=elsewhere volume import piped --node a
		"$script" volume mount from-file "$PWD/mnt"
		[ "$(cat mnt/file)" = hello ]
		"$script" volume unmount from-file

		fails 2 state backup state.db
		"$script" state backup state.db --node b
		hostpath-csi state check state.db | grep 'of node b'
		fails 5 doctor --node c
		fails 2 serve
		"$script" volume export --help
		sed -i 1d "$PODS"
		"$script" doctor`)
	contains(t, out, "running as node a", "running as node b", "Saved my notes.tar.gz")
	a.holds("piped", "hello")
}
