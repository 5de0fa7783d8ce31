package running

import (
	"strings"
	"testing"
)

func TestSocketOf(t *testing.T) {
	for _, c := range []struct{ args, environment, want string }{
		{"serve --node-id n --log-json", "CSI_ENDPOINT=unix:///alloc/csi.sock", "/alloc/csi.sock"},
		{"serve", "CSI_ENDPOINT=/a HOSTPATH_CSI_ENDPOINT=unix:/b", "/b"},
		{"serve --log-json --endpoint unix://c.sock --data-dir d", "HOSTPATH_CSI_ENDPOINT=/b", "/home/c.sock"},
		{"serve --gateway --endpoint /a", "", ""},
		{"serve --endpoint /a", "HOSTPATH_CSI_GATEWAY=true", ""},
		{"volume list --endpoint /a", "", ""},
		{"", "", ""},
	} {
		got, serves := socketOf(strings.Fields("hostpath-csi "+c.args), strings.Fields(c.environment), "/home")
		if got != c.want || serves != (c.want != "") {
			t.Errorf("%s with %s: %q, %v", c.args, c.environment, got, serves)
		}
	}
}
