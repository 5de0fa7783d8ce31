package propagation

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

const allocID = "8bdebf83-d6f6-6287-dd79-ecc38bbe36da"

// notMounted is on the root filesystem, which in a container is the image.
const notMounted = "/no-such-directory/data"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// bind returns a directory that is bound from a shared mount, as a runtime binds one from the host.
func bind(t *testing.T, propagation uintptr) string {
	t.Helper()
	sandbox.NeedMounts(t)
	host, inside := sandbox.Dir(t), sandbox.Dir(t)
	must(t, unix.Mount("tmpfs", host, "tmpfs", 0, ""))
	must(t, unix.Mount(host, inside, "", unix.MS_BIND, ""))
	must(t, unix.Mount("", inside, "", propagation, ""))
	return inside
}

func onHost(t *testing.T) {
	for _, name := range []string{"NOMAD_ALLOC_ID", "NOMAD_META_nomad_client_dir", "CSI_ENDPOINT", "KUBERNETES_SERVICE_HOST"} {
		t.Setenv(name, "")
	}
}

func inPod(t *testing.T) {
	onHost(t)
	t.Setenv("KUBERNETES_SERVICE_HOST", "10.96.0.1")
}

func inTask(t *testing.T, taskDir, socket string) {
	onHost(t)
	t.Setenv("NOMAD_ALLOC_ID", allocID)
	t.Setenv("NOMAD_TASK_NAME", "driver")
	t.Setenv("NOMAD_TASK_DIR", taskDir)
	t.Setenv("CSI_ENDPOINT", "unix://"+socket)
}

// expect wants success, or a refusal that holds all of the words.
func expect(t *testing.T, err error, words ...string) {
	t.Helper()
	if (err != nil) != (len(words) > 0) {
		t.Fatalf("got %v, want a refusal only with %q", err, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not mention %q", err, word)
		}
	}
}

func TestPrivateMountsAreFineOutsideAContainer(t *testing.T) {
	private := bind(t, unix.MS_PRIVATE)
	needs := Needs{KubeletDir: private, Disks: []string{private, notMounted}}
	onHost(t)
	expect(t, Check(needs))
	inTask(t, "/opt/nomad/alloc/"+allocID+"/driver/local", "/opt/nomad/client/csi/plugins/"+allocID+"/csi.sock")
	expect(t, Check(needs))
}

func TestAContainerThatServesNoOrchestratorIsLeftAlone(t *testing.T) {
	needs := Needs{Disks: []string{notMounted}}
	inPod(t)
	expect(t, Check(needs))
	inTask(t, "/local", "")
	t.Setenv("CSI_ENDPOINT", "")
	expect(t, Check(needs))
}

func TestNomadContainerNeedsItsDisksShared(t *testing.T) {
	shared, private, slave := bind(t, unix.MS_SHARED), bind(t, unix.MS_PRIVATE), bind(t, unix.MS_SLAVE)
	link := filepath.Join(shared, "link")
	must(t, os.Symlink(private, link))
	inTask(t, "/local", "/csi/csi.sock")

	expect(t, Check(Needs{Disks: []string{shared, shared + "/not/made/yet"}, Borrowed: []string{private}}))
	for _, dir := range []string{private, slave, link, private + "/not/made/yet"} {
		expect(t, Check(Needs{Disks: []string{shared, dir}}), dir, "rshared")
	}
	expect(t, Check(Needs{Disks: []string{notMounted}}), notMounted, "vanish", "rshared")
	expect(t, Check(Needs{Borrowed: []string{notMounted}}), notMounted, "vanish")
}

func TestPodNeedsBidirectionalMounts(t *testing.T) {
	shared, slave := bind(t, unix.MS_SHARED), bind(t, unix.MS_SLAVE)
	inPod(t)
	expect(t, Check(Needs{KubeletDir: shared, Disks: []string{shared}}))
	expect(t, Check(Needs{KubeletDir: shared, Disks: []string{slave}}), slave, "Bidirectional")
	expect(t, Check(Needs{KubeletDir: slave, Disks: []string{shared}}), slave+"/pods", slave+"/plugins", "Bidirectional")
	expect(t, Check(Needs{KubeletDir: shared, Disks: []string{notMounted}}), "hostPath")

	// The kubelet's directory may come as its parts.
	for _, part := range []string{"pods", "plugins"} {
		dir := filepath.Join(slave, part)
		must(t, os.Mkdir(dir, 0o700))
		must(t, unix.Mount(shared, dir, "", unix.MS_BIND, ""))
	}
	expect(t, Check(Needs{KubeletDir: slave, Disks: []string{shared}}))
}

func TestRawExecNeedsTheClientsOwnDirectory(t *testing.T) {
	client, other := t.TempDir(), t.TempDir()
	link := filepath.Join(other, "link")
	must(t, os.Symlink(client, link))
	inTask(t, other+"/local", client+"/csi/plugins/"+allocID+"/csi.sock")
	for _, dir := range []string{client, client + "/", link} {
		t.Setenv("NOMAD_META_nomad_client_dir", dir)
		expect(t, Check(Needs{}))
	}
	for _, dir := range []string{other, notMounted} {
		t.Setenv("NOMAD_META_nomad_client_dir", dir)
		expect(t, Check(Needs{}), "-var nomad_client_dir="+client)
	}
}

func TestExecDriverIsRefusedThoughItsMountsLookShared(t *testing.T) {
	root := filepath.Join(bind(t, unix.MS_PRIVATE), allocID, "driver")
	must(t, os.MkdirAll(root+"/proc", 0o700))
	must(t, os.Mkdir(root+"/data", 0o700))
	must(t, unix.Mount(root, root, "", unix.MS_BIND, ""))
	must(t, unix.Mount("/proc", root+"/proc", "", unix.MS_BIND|unix.MS_REC, ""))
	must(t, unix.Mount("", root+"/proc", "", unix.MS_PRIVATE|unix.MS_REC, ""))
	must(t, unix.Mount(bind(t, unix.MS_SHARED), root+"/data", "", unix.MS_BIND, ""))
	inTask(t, "/local", "/csi/csi.sock")

	// Only this thread changes its root, and it changes back so as not to hold the mount.
	answer := make(chan error)
	go func() {
		runtime.LockOSThread()
		answer <- func() error {
			for _, err := range []error{unix.Unshare(unix.CLONE_FS), unix.Chdir("/"), unix.Chroot(root)} {
				if err != nil {
					return err
				}
			}
			defer func() { _ = unix.Chroot(".") }()
			return Check(Needs{Disks: []string{"/data"}})
		}()
	}()
	expect(t, <-answer, "exec driver", "raw_exec or docker")
}
