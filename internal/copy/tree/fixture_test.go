package tree_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func must(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

// shell runs a fixed script in dir.
func shell(t testing.TB, dir, script string) string {
	t.Helper()
	return sandbox.Run(t, "sh", "-ec", `cd "$1"; `+script, "sh", dir)
}

func tmpfs(t testing.TB, options string) string {
	t.Helper()
	sandbox.NeedMounts(t)
	dir := sandbox.Dir(t)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	return dir
}

func allocated(t testing.TB, path string) int64 {
	t.Helper()
	var st unix.Stat_t
	must(t, unix.Stat(path, &st))
	return st.Blocks * 512
}
