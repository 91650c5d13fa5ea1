/* Runs the command line after an event's number, and sends it that console event once a file named
   `send-event` appears in the working folder. Wine has no window to close, so the event comes as
   Windows delivers it: on a new thread of the process, which starts at CtrlRoutine. */

#include <stdlib.h>
#include <windows.h>

int main(void) {
  wchar_t *command;
  ULONG_PTR event = wcstoul(wcspbrk(GetCommandLineW(), L" "), &command, 10);
  STARTUPINFOW startup = {.cb = sizeof startup};
  PROCESS_INFORMATION child;
  if (!CreateProcessW(NULL, command + 1, NULL, NULL, TRUE, 0, NULL, NULL, &startup, &child))
    return 100;

  while (WaitForSingleObject(child.hProcess, 20) == WAIT_TIMEOUT && !DeleteFileW(L"send-event")) {
  }
  FARPROC routine = GetProcAddress(GetModuleHandleW(L"kernelbase"), "CtrlRoutine");
  CreateRemoteThread(child.hProcess, NULL, 0, (LPTHREAD_START_ROUTINE)routine, (void *)event, 0, NULL);

  /* Windows ends a process five seconds after its console has closed. */
  if (WaitForSingleObject(child.hProcess, event == CTRL_CLOSE_EVENT ? 5000 : INFINITE))
    TerminateProcess(child.hProcess, CONTROL_C_EXIT);
  WaitForSingleObject(child.hProcess, INFINITE);
  DWORD status;
  GetExitCodeProcess(child.hProcess, &status);
  return (int)status;
}
