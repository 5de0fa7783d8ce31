package command

import "testing"

func TestAdviceNamesTheTool(t *testing.T) {
	remote := AsRemote(t.Context(), "kubectl hostpath -n $1")
	for message, want := range map[string]string{
		`run "hostpath-csi volume accept db", or see 'hostpath-csi doctor'`: `run "kubectl hostpath -n $1 volume accept db", or see 'kubectl hostpath -n $1 doctor'`,
		"Examples:\n  hostpath-csi snapshot list":                           "Examples:\n  kubectl hostpath -n $1 snapshot list",
		`stop it, and run "hostpath-csi state rebuild"`:                     "",
		`/var/lib/hostpath-csi volume "hostpath-csi volumes"`:               "",
	} {
		if want == "" {
			want = message
		}
		if got := Advise(remote, message); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
		if got := Advise(t.Context(), message); got != message {
			t.Errorf("without a tool, got %q", got)
		}
	}
}
